"""Convolution and its transpose by scipy.signal, sharing no code with convws.

Arrays are batched and channels first, and arguments are taken to be valid. Results are int64
(exact), float64 or complex128.
"""

import numpy as np
from scipy import signal

NUMPY_PAD_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def modes_of(padding_mode, rank):
    return (padding_mode,) * rank if isinstance(padding_mode, str) else tuple(padding_mode)


def pad_each(x, pads, modes):
    for axis, (pad, mode) in enumerate(zip(pads, modes, strict=True), 2):
        x = np.pad(x, [pad if a == axis else (0, 0) for a in range(x.ndim)], NUMPY_PAD_MODES[mode])
    return x


def draw_modes(rng, rank, zeros):
    """One mode or one for each axis, with this many more chances of zeros."""
    modes = [str(rng.choice(["zeros"] * zeros + [*NUMPY_PAD_MODES])) for _ in range(rank)]
    return tuple(modes) if rng.random() < 0.3 else modes[0]


def conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, *, padding_mode="zeros"):
    rank = w.ndim - 2
    x, w = widen(x, w)
    stride = per_axis(stride, rank)
    w = spread(w, per_axis(dilation, rank))
    pads = map(conv_pads, per_axis(padding, rank), x.shape[2:], w.shape[2:], stride)
    x = pad_each(x, pads, modes_of(padding_mode, rank))

    # Channels are one more axis, on which "valid" leaves only the sum over all of them.
    # SciPy conjugates the kernel, so it is conjugated first.
    dense = [
        [
            signal.correlate(channels, kernel.conj(), "valid")[0]
            for channels, kernels in zip(np.split(sample, groups), np.split(w, groups))
            for kernel in kernels
        ]
        for sample in x
    ]
    return add_bias(np.array(dense)[every(stride)], bias)


def deconv(
    x, w, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1, *,
    output_size=None,
):  # fmt: skip
    rank = w.ndim - 2
    x, w = widen(x, w)
    stride = per_axis(stride, rank)
    w = spread(w, per_axis(dilation, rank))
    windows = list(
        map(
            deconv_window,
            per_axis(padding, rank),
            x.shape[2:],
            w.shape[2:],
            stride,
            per_axis(output_padding, rank),
            per_axis(output_size, rank),
        )
    )
    # The margins make "valid" a full convolution in space, while it sums the channels.
    margins = [(span - 1, span - 1) for span in w.shape[2:]]
    x = np.pad(spread(x, stride), [(0, 0), (0, 0), *margins])

    # SciPy flips every axis of the kernel, so its channel axis is flipped first.
    full = np.array(
        [
            [
                signal.convolve(channels, kernel[::-1], "valid")[0]
                for channels, kernels in zip(np.split(sample, groups), np.split(w, groups))
                for kernel in kernels.swapaxes(0, 1)
            ]
            for sample in x
        ]
    )
    shortfalls = [(0, max(window.stop - n, 0)) for window, n in zip(windows, full.shape[2:])]
    return add_bias(np.pad(full, [(0, 0), (0, 0), *shortfalls])[(..., *windows)], bias)


def conv_backward(grad, x, w, stride=1, padding=0, dilation=1, groups=1, *, padding_mode="zeros"):
    rank = w.ndim - 2
    grad, x, w = (array.astype(np.result_type(grad, x, w, np.int64)) for array in (grad, x, w))
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    spans = spread(w, dilation).shape[2:]
    pads = list(map(conv_pads, per_axis(padding, rank), x.shape[2:], spans, stride))
    padded = pad_each(x, pads, modes_of(padding_mode, rank))

    grad_x = deconv(
        grad, w.conj(), None, stride, 0, 0, groups, dilation, output_size=padded.shape[2:]
    )
    for axis, (pad, mode) in enumerate(zip(pads, modes_of(padding_mode, rank)), 2):
        elements = np.arange(1, x.shape[axis] + 1)
        folded = np.zeros((1 + len(elements), *np.delete(grad_x.shape, axis)), grad_x.dtype)
        sources = np.pad(elements, pad, NUMPY_PAD_MODES[mode])  # 0 for a zero
        np.add.at(folded, sources, np.moveaxis(grad_x, axis, 0))
        grad_x = np.moveaxis(folded[1:], 0, axis)
    grad_w = correlate_channels(padded.conj(), grad, stride, dilation, groups, w.shape)
    return grad_x, grad_w, grad.sum((0, *range(2, grad.ndim)))


def deconv_backward(
    grad, x, w, stride=1, padding=0, output_padding=0, groups=1, dilation=1, *, output_size=None
):
    rank = w.ndim - 2
    grad, x, w = (array.astype(np.result_type(grad, x, w, np.int64)) for array in (grad, x, w))
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    spans = spread(w, dilation).shape[2:]
    sizing = per_axis(output_padding, rank), per_axis(output_size, rank)
    windows = list(map(deconv_window, per_axis(padding, rank), x.shape[2:], spans, stride, *sizing))
    sizes = [(n - 1) * step + span for n, step, span in zip(x.shape[2:], stride, spans)]
    pads = [(window.start, max(size - window.stop, 0)) for window, size in zip(windows, sizes)]
    full = np.pad(grad, [(0, 0), (0, 0), *pads])[(..., *map(slice, sizes))]

    grad_x = conv(full, w.conj(), None, stride, 0, dilation, groups)
    grad_w = correlate_channels(full, x.conj(), stride, dilation, groups, w.shape)
    return grad_x, grad_w, grad.sum((0, *range(2, grad.ndim)))


def correlate_channels(fine, coarse, stride, dilation, groups, w_shape):
    """Each channel of `coarse` slid over those of `fine` in its group, summed over the batch."""
    dense = [
        [signal.correlate(channel, slider.conj(), "valid")[0] for channel in channels]
        for channels, sliders in zip(
            np.split(fine.swapaxes(0, 1), groups),
            np.split(spread(coarse, stride).swapaxes(0, 1), groups),
        )
        for slider in sliders
    ]
    return np.array(dense)[every(dilation)][tuple(map(slice, w_shape))]


def conv_pads(padding, size, span, stride):
    """The elements added before and after one axis."""
    if padding in ("same", "same_lower"):
        outputs = -(-size // stride)
        return halves(max((outputs - 1) * stride + span - size, 0), padding)
    if isinstance(padding, str):
        return {"valid": (0, 0), "full": (span - 1, span - 1), "causal": (span - 1, 0)}[padding]
    return before_and_after(padding)


def deconv_window(padding, size, span, stride, output_padding, output_size):
    """The part of one axis of the full result that is kept. It may run past the end."""
    full = (size - 1) * stride + span + output_padding
    if padding in ("same", "same_lower"):
        kept = size * stride if output_size is None else output_size
        before, _ = halves(max(full - kept, 0), padding)
    else:
        before, after = (0, 0) if padding == "valid" else before_and_after(padding)
        kept = full - before - after if output_size is None else output_size
    return slice(before, before + kept)


def halves(total, name):
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if name == "same" else (larger, smaller)


def before_and_after(padding):
    return tuple(padding) if isinstance(padding, tuple | list) else (padding, padding)


def per_axis(value, rank):
    items = list(value) if isinstance(value, tuple | list) else [value]
    return items * rank if len(items) == 1 else items


def every(steps):
    return (..., *(slice(None, None, step) for step in steps))


def spread(array, steps):
    """Move spatial elements `steps` apart, with zeros between them."""
    sizes = [(size - 1) * step + 1 for size, step in zip(array.shape[2:], steps)]
    result = np.zeros((*array.shape[:2], *sizes), array.dtype)
    result[every(steps)] = array
    return result


def widen(x, w):
    dtype = np.result_type(x, w, np.int64)
    return x.astype(dtype), w.astype(dtype)


def add_bias(y, bias):
    return y if bias is None else y + np.reshape(bias, (-1,) + (1,) * (y.ndim - 2))
