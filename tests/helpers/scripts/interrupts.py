"""KeyboardInterrupt at arbitrary points of a call leaves the threads and the pool usable."""

import signal
from contextlib import suppress

from workload import check

check()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for step in range(1, 51):
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, step * 70e-6)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            check(2)
    check(step)
print("ok")
