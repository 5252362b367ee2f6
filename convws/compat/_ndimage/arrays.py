"""A filter's input and output, under SciPy's conventions and errors."""

import warnings
from typing import Any

import numpy as np

from convws._args.dtypes import is_extended
from convws._args.settings import read_megabytes
from convws._arrays.out_of_core import is_dask, is_out_of_core, is_traced, is_xarray, unwrap
from convws._arrays.sources import as_source
from convws._arrays.targets import as_filter_operands, commit
from convws._core.filters import Passes, Terms
from convws._core.geometry import DType
from convws._core.loading import load
from convws._core.plan import MIB
from convws._core.progress import Progress, reporter


def read_input(value: Any) -> Any:
    """As in SciPy, a mask is ignored."""
    value = unwrap(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    return value if is_dask(value) or is_traced(value) else as_source("input", value)


def apply(terms: Terms, x: Any, output: Any, workspace_mb: float, progress: Progress) -> Any:
    budget = read_megabytes("workspace_mb", workspace_mb) * MIB
    filters, passes = load("convws._routes.filters"), terms.passes

    def run(x: Any, y: Any, is_in_place: bool) -> None:
        with reporter(progress) as report:
            filters.run(terms, x, y, is_in_place, budget, report if progress else None)

    if is_traced(x) and progress:
        raise TypeError("in a network's model, give progress to the network and not to a filter")
    is_complex = x.dtype.kind == "c" or any(len(each.weights) > 1 for each in passes)
    if output is None or isinstance(output, (type, np.dtype, str)):
        dtype = _output_dtype(output, x.dtype, is_complex)
        _check(passes, x.dtype, dtype, is_complex)
        if is_traced(x) and not is_complex:
            return load("convws.compat._ndimage.tracing").record(terms, x, dtype)
        if is_traced(x):
            raise TypeError("a filter in a network's model must be real")
        if is_dask(x):
            load("convws._tiler.dask").check_can_be_lazy(x, None, None, progress or None)
            return filters.run_lazily(terms, x, dtype, budget)
        run(x, result := np.empty(x.shape, dtype), False)
        return result

    if is_traced(x):
        raise TypeError("in a network's model, output must be None or a dtype")
    if is_dask(x):
        raise ValueError(
            "output must be None or a dtype when input is a Dask array; "
            "write the result with its store() or to_zarr()"
        )
    if isinstance(output, np.ndarray):
        result, output = output, np.asarray(output)
    elif is_out_of_core(unwrap(output)):
        result = output
    elif is_xarray(output):  # passed on as it is, since it tells more than the array inside
        result = output.data
    else:
        result = output = _converted(output)
    x, y, is_in_place = as_filter_operands(x, output)
    if y.shape != x.shape:
        raise RuntimeError(f"output shape not correct: it is {y.shape}, and input's is {x.shape}")
    _check(passes, x.dtype, y.dtype, is_complex)
    run(x, y, is_in_place)
    commit(y)
    return result


def _converted(output: Any) -> Any:
    """As in SciPy, a list stands for a new array. Anything else must receive the result itself."""
    array = np.asarray(output)
    is_view = not array.size or np.may_share_memory(array, np.asarray(output))
    if not (is_view or isinstance(output, (list, tuple))):
        raise TypeError(
            f"output must be an array or a dtype, got {type(output).__name__}, "
            "of which only a copy would be written"
        )
    return array


def _output_dtype(requested: Any, x: DType, is_complex: bool) -> DType:
    dtype = x.newbyteorder("=") if requested is None else np.dtype(requested)
    if isinstance(requested, str):
        if not np.issubdtype(dtype, np.number):
            raise RuntimeError(f"output must have numeric dtype, got {requested!r}")
    elif is_complex and dtype.kind != "c":
        if requested is not None:
            warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        return np.promote_types(dtype, np.complex64)
    return dtype


def _check(passes: Passes, x: DType, y: DType, is_complex: bool) -> None:
    if is_complex and y.kind != "c":
        raise RuntimeError(f"output must have complex dtype, got {y}")
    if passes and y.kind == "c" and not is_complex:
        raise RuntimeError(f"array type {y} not supported for the output of real operands")
    for dtype in (x, y) if passes else ():
        if dtype.kind not in "biufc" or is_extended(dtype) or dtype.char == "e":
            raise RuntimeError(f"array type {dtype} not supported")
