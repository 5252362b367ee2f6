"""Public names that do not give away where their code lives."""

import opcode
import sys
from collections.abc import Callable
from typing import NoReturn


def publish(module: str) -> None:
    """Make `help()`, tracebacks and pickles name this module for all that is in its `__all__`."""
    face = sys.modules[module]
    for name in face.__all__:
        if callable(thing := getattr(face, name)):
            thing.__module__ = module


def refer_to(original: str, module: str) -> Callable[[str], NoReturn]:
    """Return the `__getattr__` of a module of drop-ins, which says where its other names are."""

    def missing(name: str) -> NoReturn:
        message = f"{module} has no {name!r}; if SciPy has it, import it from {original}"
        # `from ... import` would replace an AttributeError's message. `hasattr` needs that error.
        caller = sys._getframe(1)
        is_import = caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
        raise ImportError(message, name=module) if is_import else AttributeError(message)

    return missing
