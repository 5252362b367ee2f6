"""Hashing all that shapes a kernel's code, and nothing else.

The hash follows the names that the kernel's body really uses: to helpers, constants and the fields
of structs, in whatever module they lie. So moving a file cannot leave code stale, and editing a
planner or a comment recompiles nothing. Only this package is hashed whole, since Numba reaches its
typing and lowering rules through registries and not by name.
"""

import hashlib
import inspect
import opcode
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

# Taken at import, so that an upgrade under a running process cannot file old code under new names.
_COMPILER = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).digest()
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}  # known by their versions
_LOAD_GLOBAL = opcode.opmap["LOAD_GLOBAL"]
# Many kernels use one helper or struct, so each is described only once.
_parts = weakref.WeakKeyDictionary[Any, tuple[bytes, list[Any]]]()


def fingerprint(body: Any) -> str:
    digest = hashlib.sha256(_COMPILER)
    order, places = [body], {body: 0}
    for part in order:  # which grows
        own, used = _parts.get(part) or _parts.setdefault(part, _describe_part(part))
        for each in used:
            if places.setdefault(each, len(order)) == len(order):
                order.append(each)
        digest.update(own + repr([places[each] for each in used]).encode())
    return digest.hexdigest()


def _describe_part(part: Any) -> tuple[bytes, list[Any]]:
    """Return the hash of a function, helper, intrinsic or struct, and the others that it names."""
    if isinstance(part, FunctionType):
        facts = _facts_of(part)
    else:
        facts = [part.__annotations__] if isinstance(part, type) else [*part.definition]
    used: list[Any] = []
    return hashlib.sha256(repr([*_describe(facts, used)]).encode()).digest(), used


def _is_part(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return value.__module__.split(".")[0] not in _LIBRARIES
    if isinstance(value, type):
        return hasattr(value, "_fields")
    return "definition" in getattr(value, "__dict__", ())


def _describe(value: Any, used: list[Any]) -> Iterator[Any]:
    if type(value) in (int, float, str, bytes):
        yield value
    elif _is_part(value):
        used.append(value)
        yield ...
    elif isinstance(value, (dict, list, tuple)) or get_args(value):
        items = list(value.items() if isinstance(value, dict) else get_args(value) or value)
        yield len(items)
        for item in items:
            yield from _describe(item, used)
    else:
        is_named = inspect.isroutine(value) or isinstance(value, (type, ModuleType))
        yield value.__name__ if is_named else repr(value)


def _facts_of(function: FunctionType) -> list[Any]:
    facts: list[Any] = [function.__annotations__, function.__defaults__]
    names, used = list[str](), list[Any]()
    for code in _nested(function.__code__):
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        facts += code.co_code, repr((code.co_names, constants))
        names += code.co_names
        used += map(function.__globals__.get, _global_names(code))
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [each for each in used if isinstance(each, ModuleType)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    return facts + used


def _global_names(code: CodeType) -> Iterable[str]:
    """An attribute may be spelled like a global. `dis` is too slow for a warm start."""
    if len(code.co_names) > 127:  # an index may then take two instructions
        return code.co_names
    instructions = zip(code.co_code[::2], code.co_code[1::2])
    return [code.co_names[index >> 1] for op, index in instructions if op == _LOAD_GLOBAL]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
