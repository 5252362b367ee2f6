"""Interrupts all through the first import and compilation: each arrives, and none does harm."""

import signal
import sys

sent = received = 0


def interrupt(*_):
    global sent
    sent += 1
    raise KeyboardInterrupt


signal.signal(signal.SIGALRM, interrupt)
delay = 0.004
while True:
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        import convws  # noqa: F401, I001
        import workload

        workload.check()
        signal.setitimer(signal.ITIMER_REAL, 0)
        break
    except KeyboardInterrupt:
        received += 1
        delay = min(1.2 * delay, 0.1)
        if "numba" in sys.modules and sys.argv[1:] == ["exit"]:
            break
assert sent == received > 5, (sent, received)
print("ok")
