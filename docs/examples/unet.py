"""Run a U-Net over a large image in tiles, and get what the whole image would give."""

import itertools

import numpy as np

import convws
from convws import nn

STRIDE = 2  # of all the poolings together
HALO = 6  # the model's reach of 5 pixels, rounded up to STRIDE so that pooling windows line up
WINDOW = 64  # a multiple of STRIDE, as the image's sides must be

rng = np.random.default_rng(0)


def weights(*shape):
    return rng.standard_normal(shape, "float32") / 6


encode = convws.Conv(weights(8, 1, 3, 3), padding=1)
middle = convws.Conv(weights(16, 8, 3, 3), padding=1)
up = convws.Deconv(weights(16, 8, 2, 2), stride=2)
decode = convws.Conv(weights(1, 16, 3, 3), padding=1)


def unet(x):
    skip = nn.relu(encode(x))
    low = nn.relu(middle(nn.max_pool(skip, 2)))
    return nn.sigmoid(decode(nn.concat([skip, up(low)])))


def spans(size):
    """Along one axis: a window, the part of the image it settles, and that part within it."""
    for start in range(0, size, WINDOW - 2 * HALO):
        stop = min(start + WINDOW - 2 * HALO, size)
        # Windows stay inside the image, so that each layer pads where it would for the whole.
        first = min(max(start - HALO, 0), size - WINDOW)
        yield slice(first, first + WINDOW), slice(start, stop), slice(start - first, stop - first)


image = rng.standard_normal((1, 1, 200, 260), "float32")
net = convws.Network(unet, (1, 1, WINDOW, WINDOW))
print(net)
tiled = np.empty_like(image)
for rows, columns in itertools.product(*map(spans, image.shape[2:])):
    window, settled, kept = ((..., *pair) for pair in zip(rows, columns, strict=True))
    tiled[settled] = net(image[window])[kept]
np.testing.assert_allclose(tiled, unet(image), atol=1e-5)
