"""Hashing all that shapes a kernel's code, and nothing else.

The hash follows the names that the kernel's body really uses: to helpers, constants and the fields
of structs, in whatever module they lie. So moving a file cannot leave code stale, and editing a
planner or a comment recompiles nothing. Only this package is hashed whole, since Numba reaches its
typing and lowering rules through registries and not by name.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args, get_type_hints

# Taken at import, so that an upgrade under a running process cannot file old code under new names.
_COMPILER = [
    hashlib.sha256(path.read_bytes()).hexdigest()
    for path in sorted(Path(__file__).parent.glob("*.py"))
]
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}  # known by their versions


def fingerprint(body: Any) -> str:
    return hashlib.sha256(repr([*_COMPILER, *_describe(body, {})]).encode()).hexdigest()


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    value = getattr(value, "py_func", None) or getattr(value, "_defn", value)  # Numba's wrappers
    if isinstance(value, FunctionType) and value.__module__.split(".")[0] not in _LIBRARIES:
        yield list(seen).index(id(value)) if id(value) in seen else "function"
        if id(value) not in seen:
            seen[id(value)] = value
            yield from _describe_function(value, seen)
    elif isinstance(value, type) and hasattr(value, "_fields"):
        yield from _describe(get_type_hints(value), seen)
    elif isinstance(value, (dict, list, tuple)) or get_args(value):
        items = list(value.items() if isinstance(value, dict) else get_args(value) or value)
        yield len(items)
        for item in items:
            yield from _describe(item, seen)
    else:
        is_named = inspect.isroutine(value) or isinstance(value, (type, ModuleType))
        yield value.__name__ if is_named else repr(value)


def _describe_function(function: FunctionType, seen: dict[int, Any]) -> Iterator[Any]:
    names: list[str] = []
    for code in _nested(function.__code__):
        constants = (each for each in code.co_consts if not isinstance(each, CodeType))
        yield code.co_code, code.co_names, *constants
        names += code.co_names
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [each for each in used if isinstance(each, ModuleType)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    yield from _describe([used, function.__annotations__, function.__defaults__], seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
