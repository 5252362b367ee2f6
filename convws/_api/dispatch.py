"""The one place that picks a call's route, and the three things that can be asked of any route.

x is a network's stand-in          the call is recorded
x is a Dask array                  a lazy result, whose tasks come back here
the arrays are on a GPU            `_cuda.backend`
the device is a GPU                `_routes.gpu` streams tiles through it
all else                           `_routes.host`
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from convws._args.call import Backend, Context, Planned, Request, logger
from convws._args.dtypes import FLOAT32
from convws._args.settings import Settings, is_shape, spec_of_shape
from convws._arrays.out_of_core import is_dask, is_traced, unwrap
from convws._arrays.sources import as_array, as_source, different_devices
from convws._arrays.targets import as_target, commit
from convws._core.arrays import Spec, describe
from convws._core.loading import LateModule, load
from convws._core.plan import Plan, format_bytes
from convws._core.prepared import PackedWeights
from convws._cpu.tuning import UntunedError
from convws._memory import is_on_gpu, pool

if TYPE_CHECKING:
    from convws._cuda import backend as cuda
    from convws._routes import gpu, host, lazy
else:  # they import the kernels, or Dask
    cuda = LateModule("convws._cuda.backend")
    gpu, host, lazy = (LateModule(f"convws._routes.{name}") for name in ("gpu", "host", "lazy"))

__all__ = ["convolve", "cuda", "differentiate", "explain", "host", "planner", "read_weights"]

_description = operator.attrgetter("shape", "dtype", "strides")

pool.sources["cuda"] = lambda: load("convws._cuda.memory").DeviceSource


@functools.lru_cache(maxsize=8)
def planner(backend: Any) -> Callable[[tuple[Any, ...], float, int], Planned]:
    """Return a back end's `plan`, cached. For speed, plain tuples may stand for named ones."""

    def plan(request: tuple[Any, ...], limit: float, threads: int) -> Planned:
        specs = (spec and Spec(*spec) for spec in request[1:5])
        planned: Planned = backend.plan(Request(*request[:1], *specs, *request[5:]), limit, threads)
        return planned

    return functools.lru_cache(int(backend.MOST_PLANS))(plan)


def convolve(settings: Settings, x: Any, w: Any, bias: Any, out: Any, context: Context) -> Any:
    if type(x) is not np.ndarray:
        if is_traced(x := unwrap(x)):
            return x._record_convolution(settings, w, bias, out, context)
        if is_dask(x):
            return lazy.convolve(
                settings, x, unwrap(w), unwrap(bias), out, context, convolve, explain
            )
    values = {"x": x, "w": w}
    if bias is not None:
        values["bias"] = bias
    if out is not None:
        values["out"] = out
    arrays, is_resident = _take_in(values)
    if out is not None:
        target = arrays.pop("out")
        if is_resident:
            arrays["y"] = cuda.Resident.as_target(target, **arrays)
        else:  # as it was given, since an xarray object tells more than the array inside
            arrays["y"] = as_target(out, **arrays)
    fields = (
        settings,
        _description(arrays["x"]),
        _description(arrays["w"]),
        None if bias is None else _description(arrays["bias"]),
        None if out is None else _description(arrays["y"]),
        None,
        context.packed is not None,
    )
    results = _plan_and_run(fields, context, arrays, is_resident)
    if out is None:
        return results["y"]
    commit(arrays["y"])
    return out


def differentiate(
    settings: Settings, gradient: Any, x: Any, w: Any, needs: frozenset[str], context: Context
) -> dict[str, Any]:
    """Return "dx", "dw" and "dbias", as far as they are needed. `x` may be a shape."""
    if "w" in needs and is_shape(x):
        raise ValueError(
            f"the gradient of w needs the values of x, but x is the shape {x}; "
            "pass the array, or leave 'w' out of needs"
        )
    arrays, is_resident = _take_in(
        {"grad_output": gradient, "w": w} | ({} if is_shape(x) else {"x": x})
    )
    arrays["y"], w = arrays.pop("grad_output"), describe(arrays["w"])
    if "w" in needs:
        x = describe(arrays["x"])
    elif is_shape(x):
        x = spec_of_shape("x", x, w.dtype)
    else:  # it is not read, so it does not matter where it lies
        x = Spec.contiguous(*describe(arrays.pop("x"))[:2])
    request = Request(settings, x, w, y=describe(arrays["y"]), needs=needs)
    arrays = _plan_and_run(request, context, arrays, is_resident)
    return {f"d{need}": arrays[f"d{need}"] for need in needs}


def explain(
    settings: Settings, values: Mapping[str, Any], needs: frozenset[str] | None, context: Context
) -> Plan:
    """Return the plan for "x", "w" and perhaps "bias" and "out"; all but the bias may be shapes."""
    values = {name: value for name, value in values.items() if value is not None or name in "xw"}
    shapes = {name: value for name, value in values.items() if name != "bias" and is_shape(value)}
    arrays, is_resident = _take_in({n: values[n] for n in values if n not in shapes}, reads=False)
    dtype = FLOAT32 if settings.dtype is None else settings.dtype
    specs = {name: spec_of_shape(name, shape, dtype) for name, shape in shapes.items()}
    specs |= {name: describe(array) for name, array in arrays.items()}
    if needs is not None and "w" not in needs:
        specs["x"] = Spec.contiguous(specs["x"].shape, specs["x"].dtype)
    bias, is_prepared = specs.get("bias") if needs is None else None, context.packed is not None
    request = Request(settings, specs["x"], specs["w"], bias, specs.get("out"), needs, is_prepared)
    backend = _route(context, arrays, is_resident)
    return planner(type(backend))(request, *backend.limits()).plan


def read_weights(settings: Settings, w: Any, bias: Any, context: Context) -> tuple[Any, Any]:
    """Return a layer's weights and bias, once its context is known to suit them."""
    arrays, is_resident = _take_in({"w": w} if bias is None else {"w": w, "bias": bias})
    if is_resident or pool.names_gpu(context.device):
        cuda.Resident(context, arrays if is_resident else {}).check_layer(
            settings, describe(arrays["w"])
        )
    else:
        pool.host_pool(context.pool, context.stream)
    return arrays["w"], arrays.get("bias")


def _take_in(values: dict[str, Any], reads: bool = True) -> tuple[dict[str, Any], bool]:
    """Return the operands as the back ends take them, and whether they are on a GPU."""
    for value in values.values():
        if type(value) is not np.ndarray:
            break
    else:
        return values, False
    values = {name: unwrap(value) for name, value in values.items()}
    if on_gpu := [name for name, value in values.items() if is_on_gpu(value)]:
        if len(on_gpu) < len(values):
            raise different_devices(on_gpu[0])
        return {name: cuda.Resident.read(name, value) for name, value in values.items()}, True
    for name, value in values.items():
        if reads and name in ("w", "bias"):
            values[name] = as_array(name, value)
        elif not (reads and name == "out"):  # which `as_target` takes in, beside the others
            values[name] = as_source(name, value)
    return values, False


def _route(context: Context, arrays: Mapping[str, Any], is_resident: bool) -> Backend:
    if is_resident:
        return cuda.Resident(context, arrays)
    if context.device is not None and pool.names_gpu(context.device):
        return gpu.Streamed(context)
    return host.Host(context)


def _plan_and_run(
    request: tuple[Any, ...], context: Context, arrays: dict[str, Any], is_resident: bool
) -> dict[str, Any]:
    backend = _route(context, arrays, is_resident)
    limit, threads = backend.limits()
    try:
        planned = planner(type(backend))(request, limit, threads)
    except UntunedError as untuned:
        # The trials report no progress, and a layer does not keep the weights that they pack.
        trial = host.Host(
            context._replace(progress=None, packed=context.packed and PackedWeights())
        )
        planned = untuned.fastest_candidate(lambda candidate: _run(trial, candidate, arrays.copy()))
    return _run(backend, planned, arrays)


def _run(backend: Backend, planned: Planned, arrays: dict[str, Any]) -> dict[str, Any]:
    """Add the results to `arrays`, and fill them."""
    call, own, _ = planned
    for name in call.results:
        arrays[name] = backend.allocate(name, call)
    if own.enlarged:
        message = "workspace enlarged to %s, the least that %s needs at batch size 1"
        logger.info(message, format_bytes(own.minimum_bytes), own.algorithm)
    backend.run(planned, arrays)
    return arrays
