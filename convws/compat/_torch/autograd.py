"""Derivatives of any order, from three products.

A convolution ties together three tensors: x, w, and g, the gradient of the result y. Any two give
the third's counterpart, by a product whose own gradients are products of the same three kinds. So
these differentiate one another to any order. With u as the gradient of the product:

    product          gradient of its left    gradient of its right
    y  = Y(x, w)     DX(u, w)                DW(u, x)
    dx = DX(g, w)    Y(u, w)                 DW(g, u)
    dw = DW(g, x)    Y(x, u)                 DX(g, u)

DX and DW conjugate their right operand, so the table holds for complex numbers as it stands.

Each is an operation of torch's dispatcher, which is what `torch.compile` and `torch.export` record.
`torch.library.register_autograd` knows neither forward mode nor `torch.func`, and would silently
drop tangents. So the operations are differentiated by Functions.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convws.compat._torch import operations
from convws.compat._torch.operations import Layer, Operation


def _key_bits(names: str) -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names.split())
    return functools.reduce(lambda bits, key: bits | key.raw_repr(), keys, 0)


_PLAIN_TENSOR = _key_bits("CPU ADInplaceOrView AutogradCPU AutocastCPU")
_PLAIN_THREAD = _key_bits("BackendSelect ADInplaceOrView")


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether they are ordinary CPU tensors, and no mode, transform or tracer is watching."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_THREAD
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_TENSOR
    return not (keys or torch.overrides.has_torch_function(tensors))


@dataclasses.dataclass(slots=True, eq=False)
class _Opaque:
    """Keeps `torch.func` from taking a layer apart."""

    layer: Layer
    are_plain: bool = False  # whether the call's tensors are plain; see `_are_plain`


class _Function(torch.autograd.Function):
    """A function of tensors and a layer. A gradient or tangent of None stands for zeros."""

    operation: Operation
    arity = 2  # the number of tensor arguments

    @classmethod
    def of(cls, layer: Layer, *tensors: Tensor | None) -> Tensor:
        """Apply the function. Each of torch's wrappers costs a small layer, so skip unused ones."""
        if not _are_plain(tensors):
            return cls.operation.dispatched(*tensors, *layer)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return cls._record(*tensors, _Opaque(layer, are_plain=True))
        return cls.operation.direct(tensors, layer)

    @classmethod
    def _record(cls, *inputs: Any) -> Tensor:
        """Like `apply`, but bypassing `torch.func`."""
        return super(torch.autograd.Function, cls).apply(*inputs)  # type: ignore[misc, no-any-return]

    @classmethod
    def forward(cls, *inputs: Any) -> Tensor:
        *tensors, call = inputs
        if call.are_plain:
            return cls.operation.direct(tensors, call.layer)
        with torch._C._AutoDispatchBelowAutograd():
            return cls.operation.dispatched(*tensors, *call.layer)

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer, ctx.y_shape = inputs[-1].layer, inputs[0].shape
        ctx.set_materialize_grads(False)

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        raise NotImplementedError

    @classmethod
    def backward(cls, ctx: Any, u: Any) -> tuple[Tensor | None, ...]:
        found = [
            gradient() if is_needed else None
            for gradient, is_needed in zip(
                () if u is None else cls.gradients(ctx, u), ctx.needs_input_grad
            )
        ]
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    @classmethod
    def vmap(cls, info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        def item(index: int) -> list[Any]:
            pairs = zip(inputs, axes)
            return [each if axis is None else each.select(axis, index) for each, axis in pairs]

        if not info.batch_size:
            raise ValueError("vmap needs at least one item to convolve, got an axis of size 0")
        return torch.stack([cls.apply(*item(index)) for index in range(info.batch_size)]), 0

    @classmethod
    def register(cls) -> None:
        def kernel(apply: Callable[..., Tensor], *arguments: Any) -> Tensor:
            return apply(*arguments[: cls.arity], _Opaque(Layer.of(arguments[cls.arity :])))

        for key, apply in (
            ("Autograd", cls._record),
            ("FuncTorchDynamicLayerFrontMode", cls.apply),
        ):
            torch.library.impl(cls.operation.name, key, functools.partial(kernel, apply))


class _Bilinear(_Function):
    """Linear in each of two tensors, so the gradient of either needs only the other."""

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        super().setup_context(ctx, inputs, output)
        (left, right), (needs_left, needs_right) = inputs[:2], ctx.needs_input_grad[:2]
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.save_for_forward(left, right)  # torch lets go of these when the call returns

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        layer, (left, right) = ctx.layer, ctx.saved_tensors
        d_left, d_right, *d_bias, _ = tangents
        if d_left is None and d_right is None:
            zeros = (each.new_zeros(()).expand(each.shape) for each in (left, right))
            return cls.of(layer, *zeros, *d_bias)
        if d_left is None:
            return cls.of(layer, left, d_right, *d_bias)
        tangent = cls.of(layer, d_left, right, *d_bias)
        if d_right is None:
            return tangent
        return _TangentSum.of(layer, tangent, cls.of(layer, left, d_right, *[None] * len(d_bias)))


class Output(_Bilinear):
    operation, arity = operations.output, 3

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        super().setup_context(ctx, inputs, output)
        ctx.layer = ctx.layer.with_input(inputs[0])

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        layer, (x, w) = ctx.layer, ctx.saved_tensors
        return (
            lambda: _InputGradient.of(layer, u, w),
            lambda: _WeightGradient.of(layer, u, x),
            lambda: _BiasGradient.of(layer, u),
        )


class _InputGradient(_Bilinear):
    operation = operations.input_gradient

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        layer, (g, w) = ctx.layer, ctx.saved_tensors
        return lambda: Output.of(layer, u, w, None), lambda: _WeightGradient.of(layer, g, u)


class _WeightGradient(_Bilinear):
    operation = operations.weight_gradient

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        layer, (g, x) = ctx.layer, ctx.saved_tensors
        return lambda: Output.of(layer, x, u, None), lambda: _InputGradient.of(layer, g, u)


class _BiasGradient(_Function):
    operation, arity = operations.bias_gradient, 1

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        spatial = [1] * (len(ctx.layer.w_shape) - 2)
        return [lambda: u.view(len(u), *spatial).expand(ctx.y_shape)]

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        return cls.of(ctx.layer, tangents[0])


class _TangentSum(_Function):
    """Inside `jvp`, an outer `torch.func.jvp` follows Functions but takes `+` for a constant."""

    @classmethod
    def of(cls, layer: Layer, *tensors: Tensor | None) -> Tensor:
        return cls.apply(*tensors, _Opaque(layer))  # type: ignore[no-any-return]

    @classmethod
    def forward(cls, *inputs: Any) -> Tensor:
        return torch.add(*inputs[:2])

    @classmethod
    def gradients(cls, ctx: Any, u: Tensor) -> Sequence[Callable[[], Tensor]]:
        return lambda: u, lambda: u

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        given: list[Tensor] = [tangent for tangent in tangents if tangent is not None]
        return given[0] if len(given) == 1 else cls.of(ctx.layer, *given)


for _function in (Output, _InputGradient, _WeightGradient, _BiasGradient):
    _function.register()
