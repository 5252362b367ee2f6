"""The kernel cache's key follows all that a kernel uses, and nothing that only plans."""

import subprocess
import sys
from types import ModuleType

import pytest

from convws._cpu.jit.fingerprint import fingerprint

LIBRARY = """
from collections.abc import Sequence
from typing import NamedTuple
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import linear_map

LINE = 64
CYCLES = 1.5  # a planner's

class Inner(NamedTuple):
    start: int
    stop: int

class Job(NamedTuple):
    parts: Sequence[Inner]

@helper
def lines(nbytes):
    return nbytes // LINE

mix = linear_map([[(0.25, 0)]], 1, 1)

def plan():
    return 3 * CYCLES
"""
KERNEL = """
def factory(lanes=8):
    def body(job: library.Job) -> None:
        def inner():
            return library.lines(lanes + 1)
        library.mix(inner())
    return body
"""


def fingerprint_after(old="", new=""):
    assert old in LIBRARY + KERNEL
    library, user = ModuleType("library"), ModuleType("user")
    user.library = library
    exec(LIBRARY.replace(old, new), vars(library))
    exec(KERNEL.replace(old, new), vars(user))
    return fingerprint(user.factory())


@pytest.mark.parametrize(
    "edit",
    [
        ("LINE = 64", "LINE = 128"),
        ("nbytes // LINE", "nbytes % LINE"),
        ("start: int\n    stop: int", "stop: int\n    start: int"),
        ("0.25", "0.5"),
        ("lanes=8", "lanes=16"),
        ("lanes + 1", "lanes + 2"),
    ],
)
def test_whatever_a_kernel_uses_changes_it(edit):
    assert fingerprint_after(*edit) != fingerprint_after()


@pytest.mark.parametrize(
    "edit", [("1.5", "2.5"), ("3 * CYCLES", "4"), ("@helper", "# Note.\n@helper")]
)
def test_planners_and_comments_do_not(edit):
    assert fingerprint_after(*edit) == fingerprint_after()


def test_every_kernel_has_the_same_one_in_another_process():
    program = """
import importlib, sys
import numpy as np
importlib.import_module(sys.argv[1])  # so that the kernels are imported in another order
from convws._cpu import inventory
from convws._cpu.jit.fingerprint import fingerprint
print(sorted(fingerprint(k.body()) for k in inventory.list_kernels(np.dtype("f4"))))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program, module])
        for module in ("convws", "convws._network.operators")
    )
    assert first == second
    assert first.count(b",") > 50
