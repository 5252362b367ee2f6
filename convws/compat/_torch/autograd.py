"""Derivatives of any order, from three products.

A convolution ties together three tensors: x, w, and g, the gradient of the result y. Any two give
the third's counterpart, by a product whose own gradients are products of the same three kinds. So
these differentiate one another to any order. With u as the gradient of the product:

    product          gradient of its left    gradient of its right
    y  = Y(x, w)     DX(u, w)                DW(u, x)
    dx = DX(g, w)    Y(u, w)                 DW(g, u)
    dw = DW(g, x)    Y(x, u)                 DX(g, u)

DX and DW conjugate their right operand, so the table holds for complex numbers as it stands.
"""

from typing import Any

import torch
from torch import Tensor

from convws.compat._torch.layer import Layer


class _Operation(torch.autograd.Function):
    """A function of a `Layer` and tensors. A gradient or tangent of None stands for zeros."""

    @classmethod
    def of(cls, layer: Layer, *tensors: Tensor | None) -> Tensor:
        """`apply`, with types."""
        result: Tensor = cls.apply(layer, *tensors)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer = inputs[0]
        ctx.set_materialize_grads(False)

    @classmethod
    def vmap(
        cls, info: Any, axes: tuple[int | None, ...], layer: Layer, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        def item(index: int) -> list[Tensor]:
            pairs = zip(tensors, axes[1:], strict=True)
            return [each if axis is None else each.select(axis, index) for each, axis in pairs]

        if not info.batch_size:
            raise ValueError("vmap needs at least one item to convolve, got an axis of size 0")
        return torch.stack([cls.of(layer, *item(index)) for index in range(info.batch_size)]), 0


class _Product(_Operation):
    """Linear in each of two tensors, so the gradient of either needs only the other."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Operation.setup_context(ctx, inputs, output)
        left, right = inputs[1:3]
        needs_left, needs_right = ctx.needs_input_grad[1:3]
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.save_for_forward(left, right)  # torch lets go of these when the call returns

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        layer, (left, right) = ctx.layer, ctx.saved_tensors
        _, d_left, d_right, *d_bias = tangents
        if d_left is None and d_right is None:
            return cls.of(layer, layer.zeros(left.shape), layer.zeros(right.shape), *d_bias)
        if d_left is None:
            return cls.of(layer, left, d_right, *d_bias)
        tangent = cls.of(layer, d_left, right, *d_bias)
        if d_right is None:
            return tangent
        return _Sum.of(layer, tangent, cls.of(layer, left, d_right))


class Output(_Product):
    @staticmethod
    def forward(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.output(x, w, bias)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (x, w) = ctx.layer, ctx.saved_tensors
        return (
            None,
            _InputGradient.of(layer, u, w) if _needs(ctx, 1, u) else None,
            _WeightGradient.of(layer, u, x) if _needs(ctx, 2, u) else None,
            _BiasGradient.of(layer, u) if _needs(ctx, 3, u) else None,
        )


class _InputGradient(_Product):
    @staticmethod
    def forward(layer: Layer, g: Tensor, w: Tensor) -> Tensor:
        return layer.gradient("x", g, w=w)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (g, w) = ctx.layer, ctx.saved_tensors
        return (
            None,
            Output.of(layer, u, w) if _needs(ctx, 1, u) else None,
            _WeightGradient.of(layer, g, u) if _needs(ctx, 2, u) else None,
        )


class _WeightGradient(_Product):
    @staticmethod
    def forward(layer: Layer, g: Tensor, x: Tensor) -> Tensor:
        return layer.gradient("w", g, x=x)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (g, x) = ctx.layer, ctx.saved_tensors
        return (
            None,
            Output.of(layer, x, u) if _needs(ctx, 1, u) else None,
            _InputGradient.of(layer, g, u) if _needs(ctx, 2, u) else None,
        )


class _BiasGradient(_Operation):
    @staticmethod
    def forward(layer: Layer, g: Tensor) -> Tensor:
        return layer.gradient("bias", g)

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        spatial = [1] * (len(ctx.layer.w_shape) - 2)
        return None, None if u is None else u.view(len(u), *spatial).expand(ctx.layer.y_shape)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        return _BiasGradient.of(ctx.layer, tangent)


class _Sum(_Operation):
    """Inside `jvp`, an outer `torch.func.jvp` follows Functions but takes `+` for a constant."""

    @staticmethod
    def forward(layer: Layer, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    @staticmethod
    def backward(ctx: Any, u: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, u, u

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Tensor:
        given: list[Tensor] = [tangent for tangent in tangents if tangent is not None]
        return given[0] if len(given) == 1 else _Sum.of(ctx.layer, *given)


def _needs(ctx: Any, index: int, u: Tensor | None) -> bool:
    return u is not None and ctx.needs_input_grad[index]
