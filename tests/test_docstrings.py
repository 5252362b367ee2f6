"""Every public name has an example in its docstring, and it gives what it shows."""

import doctest

import numpy as np
import pytest

import convws
from public import public_things

THINGS = public_things()


MARKS = {"precompile": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in THINGS])
def test_docstring(name):
    if "import torch" in THINGS[name].__doc__:
        pytest.importorskip("torch")
    namespace = {"np": np, "convws": convws, **vars(convws)}
    test = doctest.DocTestParser().get_doctest(THINGS[name].__doc__, namespace, name, None, None)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted > 0
    assert result.failed == 0
