"""The state that Ctrl-C can leave: the main thread has the import lock, and our thread wants it."""

import _imp
import _thread
import importlib
import os
import sys
import threading

import convws
from convws._core.loading import shielded

has_begun = threading.Event()


def abandoned_work():
    has_begun.set()
    importlib.import_module("colorsys")


_imp.acquire_lock()
_thread.start_new_thread(shielded, (abandoned_work,))
has_begun.wait()

if sys.argv[1] == "call":
    assert convws.plan_conv((1, 4, 8, 8), (4, 4, 3, 3)).output_shape == (1, 4, 6, 6)
elif sys.argv[1] == "fork":
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
print("ok")
