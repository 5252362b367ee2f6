"""From a kernel's body to object code, which uses no Python object and nothing of Numba's.

Numba makes the IR. It is optimised and assembled here, so that no setting of Numba's reaches it.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from convws._core.collector import collector_paused
from convws._cpu.jit import target
from convws._cpu.jit.numba_types import numba_type

_OPTIONS = {
    "_nrt": False,  # without Numba's runtime, a kernel that allocates does not compile
    "error_model": "numpy",
    "boundscheck": False,
    "debug": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
# Numba's passes for features that no kernel has. They would take a twentieth of its time.
_UNUSED = ("InlineOverloads", "NopythonRewrites", "WithLifting")
_machine = functools.cache(target.current.machine)


class _Library(JITCodeLibrary):
    """Only holds IR, with that of its callees linked in."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(_machine().target_data)
        builder = _pass_builder()
        passes = builder.getFunctionPassManager()
        for function in module.functions:
            if not function.is_declaration:
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Compiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in _UNUSED]
        pipeline.finalize()
        return [pipeline]


def _pass_builder() -> Any:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    return llvm.create_pass_builder(_machine(), options)


def _dispatcher(function: Callable[..., Any], is_inlined: bool = True) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("convws needs Numba's compiler: unset NUMBA_DISABLE_JIT")
    return numba.njit(pipeline_class=_Compiler, forceinline=is_inlined, **_OPTIONS)(function)


def declare_helper(function: Callable[..., Any], is_inlined: bool) -> tuple[Any, Any]:
    """Return what Numba makes of it, which the caller must keep alive, and its type."""
    compiled = _dispatcher(function, is_inlined)
    # Numba would compile it again for every constant that it is called with.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: template(tuple(map(types.unliteral, args)), kws)
    return compiled, numba.typeof(compiled)


def declare_intrinsic(typing: Callable[..., Any], prefer_literal: bool) -> tuple[Any, Any]:
    declared = extending.intrinsic(prefer_literal=prefer_literal)(typing)
    cpu_target.typing_context.refresh()
    return declared, cpu_target.typing_context.resolve_value_type(declared)


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    with collector_paused():
        try:
            yield
        finally:
            gc.collect(0)  # here, since a finalizer on the main thread would swallow a Ctrl-C


def _entry_point(compiled: Any, symbol: str) -> Any:
    """Return a module whose C function calls a compiled one. No kernel raises."""
    context, body = compiled.target_context, compiled.fndesc
    module = context.create_module("entry")
    callee = context.declare_function(module, body)
    callee.attributes.clear()
    parameters = [context.get_value_type(each) for each in body.argtypes]
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    context.call_conv.call_function(builder, callee, body.restype, body.argtypes, entry.args)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


@global_compiler_lock
def optimised_module(body: Callable[..., None], symbol: str) -> Any:
    hints = get_type_hints(body)
    signature = tuple(numba_type(hint) for name, hint in hints.items() if name != "return")
    (dispatcher := _dispatcher(body)).compile(types.void(*signature))
    (compiled,) = dispatcher.overloads.values()
    module = _entry_point(compiled, symbol)
    module.link_in(compiled.library._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    builder = _pass_builder()
    builder.getModulePassManager().run(module, builder)
    return module


def object_code(body: Callable[..., None], symbol: str) -> bytes:
    with _collecting_once():
        return bytes(_machine().emit_object(optimised_module(body, symbol)))
