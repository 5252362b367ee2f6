"""Public names that do not give away where their code lives."""

import sys


def publish(module: str) -> None:
    """Make `help()`, tracebacks and pickles name this module for all that is in its `__all__`."""
    face = sys.modules[module]
    for name in face.__all__:
        if callable(thing := getattr(face, name)):
            thing.__module__ = module
