"""Networks of the usual shapes, with seeded weights."""

import itertools

import numpy as np

import convws
from convws import nn


def conv(inputs, outputs, size, stride=1, groups=1):
    rng = np.random.default_rng([inputs, outputs, size])
    w = rng.standard_normal((outputs, inputs // groups, size, size), "f")
    bias = rng.standard_normal(outputs, "f") / 4
    return convws.Conv(w / w[0].size ** 0.5, bias, stride, size // 2, groups=groups)


def resnet():
    stem, head, blocks = conv(3, 32, 7, 2), conv(256, 100, 1), []
    for inputs, outputs in itertools.pairwise((32, 32, 64, 64, 128, 256)):
        skip = conv(inputs, outputs, 1, 2) if outputs > inputs else lambda x: x
        blocks.append(
            (conv(inputs, outputs, 3, outputs // inputs), conv(outputs, outputs, 3), skip)
        )

    def model(x):
        x = nn.max_pool(nn.relu(stem(x)), 3, 2, 1)
        for first, second, skip in blocks:
            x = nn.relu(second(nn.relu(first(x))) + skip(x))
        return head(nn.global_avg_pool(x))

    return model


def mobilenet():
    stem, blocks, inputs = conv(3, 16, 3, 2), [], 16
    for outputs, stride in [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (160, 2)]:
        wide = 6 * inputs
        layers = conv(inputs, wide, 1), conv(wide, wide, 3, stride, wide), conv(wide, outputs, 1)
        blocks.append((*layers, stride == 1))
        inputs = outputs

    def model(x):
        x = nn.relu(stem(x))
        for expand, depthwise, project, is_residual in blocks:
            y = project(nn.relu(depthwise(nn.relu(expand(x)))))
            x = x + y if is_residual else y
        return nn.global_avg_pool(x)

    return model


def unet():
    widths = [16, 32, 64]
    downs = [conv(inputs, outputs, 3) for inputs, outputs in zip([3, *widths], widths)]
    rng, middle = np.random.default_rng(0), conv(64, 128, 3)
    ups = [convws.Deconv(rng.standard_normal((2 * n, n, 2, 2), "f") / 8, stride=2) for n in widths]
    merges = [conv(2 * n, n, 3) for n in widths]

    def model(x):
        skips = []
        for down in downs:
            skips.append(nn.leaky_relu(down(x)))
            x = nn.max_pool(skips[-1], 2)
        x = nn.relu(middle(x))
        for up, merge, skip in reversed(list(zip(ups, merges, skips))):
            x = nn.relu(merge(nn.concat([up(x), skip])))
        return nn.sigmoid(x[:, :1])

    return model


MODELS = {"resnet": resnet, "mobilenet": mobilenet, "unet": unet}


def step_rows(plan):
    """Return the lines of a printed plan that come after its summary and the table's header."""
    return str(plan).partition("\n\n")[2].splitlines()[1:]
