"""A call from an exit handler that runs after any which convws registers."""

import atexit


@atexit.register
def last_call():
    check()
    print("ok")


from workload import check  # noqa: E402

check()
