"""Float64 answers from NumPy alone, so that no contender judges itself."""

import numpy as np


def answers(workload, operands):
    """The result in a list, or for a backward workload the gradients of x, w and the bias."""
    *gradient, x, w = (array.astype(np.float64) for array in operands)
    if workload.group == "filter":
        return [_filter_by_fft(workload, x, w)]
    is_conv = workload.operation == "conv"
    forward, adjoint = (_gather, _scatter) if is_conv else (_scatter, _gather)
    if not workload.backward:
        return [forward(workload, x, w, workload.output_shape)]
    (dy,) = gradient
    dw = _weight_gradient(workload, *((x, dy) if is_conv else (dy, x)))
    return [adjoint(workload, dy, w, x.shape), dw, dy.sum((0, *range(2, dy.ndim)))]


def relative_error(result, expected):
    """The largest error over the largest value, in the worst of the result's arrays."""
    errors = []
    parts = result if isinstance(result, tuple) else [result]
    for found, exact in zip(map(np.asarray, parts), expected, strict=True):
        if found.shape != exact.shape:
            return np.inf
        errors.append(np.abs(found - exact).max() / np.abs(exact).max())
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def pad(workload, array):
    return np.pad(array, [(0, 0), (0, 0), *((p, p) for p in workload.per_axis("padding"))])


def _taps(workload, grid):
    """Yield each tap's index in the weights, and the elements of a padded sample that it meets."""
    steps = list(zip(workload.per_axis("dilation"), workload.per_axis("stride"), grid))
    for tap in np.ndindex(workload.w_shape[2:]):
        elements = (slice(k * d, k * d + (n - 1) * s + 1, s) for k, (d, s, n) in zip(tap, steps))
        yield (..., *tap), (..., *elements)


def _by_group(workload, array):
    groups = workload.geometry.get("groups", 1)
    return array.reshape(groups, len(array) // groups, -1)


def _product(left, right):
    # matmul is slow at depth 1, and uses no BLAS on strided operands.
    if left.shape[-1] == 1:
        return left * right
    return np.ascontiguousarray(left) @ np.ascontiguousarray(right)


def _gather(workload, fine, w, shape):
    coarse = np.zeros(shape)
    for source, target in zip(pad(workload, fine), coarse):
        for tap, elements in _taps(workload, shape[2:]):
            term = _product(_by_group(workload, w[tap]), _by_group(workload, source[elements]))
            target += term.reshape(target.shape)
    return coarse


def _scatter(workload, coarse, w, shape):
    fine = pad(workload, np.zeros(shape))
    for source, target in zip(coarse, fine):
        for tap, elements in _taps(workload, coarse.shape[2:]):
            term = _product(_by_group(workload, w[tap]).mT, _by_group(workload, source))
            target[elements] += term.reshape(target[elements].shape)
    return fine[..., *(slice(p, p + n) for p, n in zip(workload.per_axis("padding"), shape[2:]))]


def _weight_gradient(workload, fine, coarse):
    dw = np.zeros(workload.w_shape)
    for image, factors in zip(pad(workload, fine), coarse):
        for tap, elements in _taps(workload, coarse.shape[2:]):
            term = _by_group(workload, factors) @ _by_group(workload, image[elements]).mT
            dw[tap] += term.reshape(dw.shape[:2])
    return dw


def _filter_by_fft(workload, x, w):
    """For one input channel at stride 1, where there may be thousands of taps."""
    x, axes = pad(workload, x), range(2, x.ndim)
    size = x.shape[2:]
    spectrum = np.fft.rfftn(x, size, axes) * np.fft.rfftn(w.swapaxes(0, 1), size, axes).conj()
    return np.fft.irfftn(spectrum, size, axes)[..., *map(slice, workload.output_shape[2:])]
