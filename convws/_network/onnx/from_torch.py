"""Exporting a PyTorch module, and checking that the file stands for it at other sizes too."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from convws._core.geometry import DType, Shape
from convws._network.inputs import Sizes

# What free sizes are exported at and checked at, by the number of free axes: tried in turn.
_TRIALS = {1: (256, 1920, 64), 2: (64, 96, 256), 3: (32, 64, 48, 96)}
_TOLERANCE = 0.02  # of the largest result; a wrong graph is far off, and rounding is far below it


def _examples(sizes: Sequence[Sizes], size: int, dtype: Any, is_check: bool) -> tuple[Any, ...]:
    """A check's first free size is twice the export's."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for own in sizes:
        shape: list[int] = [n or (size if axis else 1) for axis, n in enumerate(own)]
        if is_check and None in own[1:]:
            shape[own.index(None, 1)] *= 2
        tensors.append(torch.randn(shape, generator=generator).to(dtype))
    return tuple(tensors)


def _results(returned: Any) -> list[Any]:
    if isinstance(returned, torch.Tensor):
        return [returned]
    items = returned.values() if isinstance(returned, dict) else returned or ()
    return [tensor for item in items for tensor in _results(item)]


class Exported:
    def __init__(self, module: Any, sizes: Sequence[Sizes]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        floats = (
            t.dtype
            for t in module.state_dict().values()
            if torch.is_tensor(t) and t.is_floating_point()
        )
        own = next(floats, torch.float32)
        self.dtype: DType = np.dtype({torch.float16: "f2", torch.float64: "f8"}.get(own, "f4"))
        wide = torch.float64 if own == torch.float64 else torch.float32
        # Old-style weight norms leave results on the module, which deepcopy refuses.
        results = (
            t for each in module.modules() for t in vars(each).values() if torch.is_tensor(t)
        )
        detached = {id(t): t.detach().clone() for t in results if not t.is_leaf}
        self._module = copy.deepcopy(module, detached).to("cpu", wide).eval()
        free = max(own[1:].count(None) for own in sizes)
        for size in (trials := _TRIALS[min(max(free, 1), 3)]):
            try:
                self.file = self._export(sizes, _examples(sizes, size, wide, False))
            except (RuntimeError, ValueError, AssertionError) as error:
                if size == trials[-1] or not free:
                    raise ValueError(f"torch cannot export this module: {error}") from error
            else:
                self._check = _examples(sizes, size, wide, True) if free else None
                return

    def _export(self, sizes: Sequence[Sizes], examples: tuple[Any, ...]) -> bytes:
        names = [f"x{i}" for i in range(len(sizes))]
        axes = {
            name: {a: f"{name}_{a}" for a, n in enumerate(own) if n is None or a == 0}
            for name, own in zip(names, sizes)
        }
        file: Any = io.BytesIO()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            options: dict[str, Any] = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(self._module, examples, file, opset_version=18, **options)
        return bytes(file.getvalue())

    def check(self, network: Callable[[Any], Any]) -> None:
        """The exporter follows Python's branches at one size only, and keeps numbers made there."""
        if self._check is None:
            return
        with torch.no_grad():
            wanted = [tensor.numpy() for tensor in _results(self._module(*self._check))]
        arrays = tuple(tensor.numpy() for tensor in self._check)
        found = network(arrays if arrays[1:] else arrays[0])
        for ours, theirs in zip(found if isinstance(found, tuple) else [found], wanted):
            limit = _TOLERANCE * np.abs(np.nan_to_num(theirs.astype(float))).max(initial=0)
            shape: Shape = ours.shape
            if shape != theirs.shape or np.mean(np.abs(ours - theirs.astype(float)) > limit) > 0.01:
                raise ValueError(
                    f"the exported module differs from the module on an input of shape "
                    f"{arrays[0].shape}, so its code seems to depend on the size; give input_shape "
                    "fixed sizes"
                )
