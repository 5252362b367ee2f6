"""Interrupts all through the first import and compilation: each arrives, and none does harm."""

import signal
import sys

sent = received = 0


def interrupt(_, frame):
    global sent
    if frame.f_code.co_qualname == "_get_module_lock.<locals>.cb":
        # Every import ends in this finalizer of Python's own, which drops any exception.
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        return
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
