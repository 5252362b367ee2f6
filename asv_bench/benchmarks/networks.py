"""A whole network."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np

import convws


def resnet18(library):
    """With batch norms folded away, and seeded weights. `library.conv` makes a layer."""
    rng = np.random.default_rng(0)

    def conv(inputs, outputs, size, stride=1):
        w = rng.standard_normal((outputs, inputs, size, size), "f") / (size * inputs**0.5)
        return library.conv(w, rng.standard_normal(outputs, "f"), stride, size // 2)

    stem, head, blocks = conv(3, 64, 7, 2), conv(512, 1000, 1), []
    for inputs, outputs in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        skip = conv(inputs, outputs, 1, 2) if outputs > inputs else lambda x: x
        blocks.append(
            (conv(inputs, outputs, 3, outputs // inputs), conv(outputs, outputs, 3), skip)
        )

    def model(x):
        x = library.max_pool(library.relu(stem(x)), 3, 2, 1)
        for first, second, skip in blocks:
            x = library.relu(library.add(second(library.relu(first(x))), skip(x)))
        return head(library.global_avg_pool(x))

    return model


def with_convws(x, **budget):
    library = SimpleNamespace(**vars(convws.nn), conv=convws.Conv, add=lambda a, b: a + b)
    return partial(convws.Network(resnet18(library), x.shape, **budget), x)


class ResNet18:
    def setup(self):
        self.call = with_convws(np.ones((1, 3, 224, 224), "f"))
        self.call()

    def time_call(self):
        self.call()
