"""The examples in the docstrings of public names give what they show."""

import doctest
import inspect

import numpy as np
import pytest

import convws


def public_things():
    for module in (convws, convws.nn, convws.arena):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield name, thing
            if inspect.isclass(thing):
                methods = inspect.getmembers(thing, inspect.isroutine)
                yield from ((f"{name}.{n}", method) for n, method in methods if n[0] != "_")


EXAMPLES = {
    name: thing.__doc__ for name, thing in public_things() if ">>>" in (thing.__doc__ or "")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring(name):
    namespace = {"np": np, "convws": convws, **vars(convws)}
    test = doctest.DocTestParser().get_doctest(EXAMPLES[name], namespace, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0
