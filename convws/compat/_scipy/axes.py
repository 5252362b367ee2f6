"""Convolving along some axes only. Along the others, the operands are paired or broadcast."""

import numpy as np

from convws._core.arrays import Array
from convws._core.regions import Region, shape_of, slices, tiles_of, whole
from convws.compat._scipy.parts import convolve_finite, is_finite
from convws.compat._scipy.sliding import Method, prepare, slide


def convolve_along(in1: Array, in2: Array, region: Region, axes: list[int], how: Method) -> Array:
    sizes = [np.prod([array.shape[a] for a in axes]) for array in (in1, in2)]
    image, kernel = (in1, in2) if sizes[0] >= sizes[1] else (in2, in1)
    others = [a for a in range(image.ndim) if a not in axes]

    def crop(array: Array) -> Array:
        sizes = enumerate(array.shape)
        wanted = (region[a] if a in others and n > 1 else range(n) for a, n in sizes)
        return array[slices(tuple(wanted))]

    image, kernel = crop(image), crop(kernel)
    region = tuple(range(len(r)) if a in others else r for a, r in enumerate(region))
    paired = sorted((a for a in others if kernel.shape[a] > 1), key=kernel.shape.__getitem__)
    if not paired:
        return convolve_finite(image, kernel, region, how)

    shape = [kernel.shape[a] if a in paired else n for a, n in enumerate(image.shape)]
    image, out = np.broadcast_to(image, shape), np.empty(shape_of(region), how.dtype)
    # The longest axis becomes the groups of one call, unless a tap must be kept from the padding.
    groups = paired.pop() if is_finite(kernel) else None
    part = tuple(range(1) if a in paired else r for a, r in enumerate(region))
    for place in tiles_of(whole(out.shape), shape_of(part)):
        index = tuple(at if a in paired else slice(None) for a, at in enumerate(slices(place)))
        if groups is None:
            out[index] = convolve_finite(image[index], kernel[index], part, how)
        else:
            taps, method = prepare(kernel[index], out[index].size // shape[groups], how, True)
            slide(image[index], taps, part, out[index], method, groups)
    return out
