"""Textbook networks with seeded weights and folded batch norms, in any library's operations."""

import itertools
from types import SimpleNamespace

import numpy as np

import convws

CONVWS = SimpleNamespace(**vars(convws.nn), conv=convws.Conv, deconv=convws.Deconv)


class Layers:
    """Makes a library's layers, with weights that keep activations near 1."""

    def __init__(self, library, rank=2):
        self._library, self._rank, self._rng = library, rank, np.random.default_rng(0)

    def _weights(self, channels, size, outputs):
        w = self._rng.standard_normal((*channels, *[size] * self._rank), "f")
        return w / (w.size / outputs) ** 0.5, self._rng.standard_normal(outputs, "f") / 4

    def conv(self, inputs, outputs, size, stride=1, dilation=1, groups=1):
        weights = self._weights((outputs, inputs // groups), size, outputs)
        return self._library.conv(*weights, stride, size // 2 * dilation, dilation, groups)

    def deconv(self, inputs, outputs, size, stride):
        weights = self._weights((inputs, outputs), size, outputs)
        return self._library.deconv(*weights, stride, (size - stride) // 2)


def resnet18(nn):
    conv = Layers(nn).conv
    stem, head, blocks = conv(3, 64, 7, 2), conv(512, 1000, 1), []
    for inputs, outputs in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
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


def resnet50(nn):
    conv = Layers(nn).conv
    stem, head, blocks = conv(3, 64, 7, 2), conv(2048, 1000, 1), []
    for inputs, outputs in itertools.pairwise(
        (64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3)
    ):
        width, stride = outputs // 4, 2 if outputs == 2 * inputs else 1
        skip = conv(inputs, outputs, 1, stride) if outputs > inputs else lambda x: x
        blocks.append(
            (conv(inputs, width, 1), conv(width, width, 3, stride), conv(width, outputs, 1), skip)
        )

    def model(x):
        x = nn.max_pool(nn.relu(stem(x)), 3, 2, 1)
        for reduce, middle, expand, skip in blocks:
            x = nn.relu(expand(nn.relu(middle(nn.relu(reduce(x))))) + skip(x))
        return head(nn.global_avg_pool(x))

    return model


def mobilenet_v2(nn):
    conv = Layers(nn).conv
    stem, last, head = conv(3, 32, 3, 2), conv(320, 1280, 1), conv(1280, 1000, 1)
    widths, blocks = (32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320), []
    for inputs, outputs in itertools.pairwise(widths):
        stride = 2 if inputs < outputs and outputs in (24, 32, 64, 160) else 1
        wide = 6 * inputs if blocks else inputs
        layers = [conv(inputs, wide, 1), conv(wide, wide, 3, stride, groups=wide)][not blocks :]
        blocks.append((layers, conv(wide, outputs, 1), inputs == outputs))

    def model(x):
        x = nn.clip(stem(x), 0, 6)
        for layers, project, is_residual in blocks:
            y = x
            for layer in layers:
                y = nn.clip(layer(y), 0, 6)
            x = project(y) + x if is_residual else project(y)
        return head(nn.global_avg_pool(nn.clip(last(x), 0, 6)))

    return model


def unet(nn):
    layers = Layers(nn)

    def twice(inputs, width):
        first, second = layers.conv(inputs, width, 3), layers.conv(width, width, 3)
        return lambda x: nn.relu(second(nn.relu(first(x))))

    widths = (16, 32, 64)
    downs = [twice(*pair) for pair in itertools.pairwise((1, *widths))]
    ups = [(layers.deconv(2 * n, n, 2, 2), twice(2 * n, n)) for n in reversed(widths)]
    bottom, head = twice(64, 128), layers.conv(16, 2, 1)

    def model(x):
        skips = []
        for down in downs:
            skips.append(down(x))
            x = nn.max_pool(skips[-1], 2, 2, 0)
        x = bottom(x)
        for grow, merge in ups:
            x = merge(nn.concat([skips.pop(), grow(x)]))
        return head(x)

    return model


def upscaler(nn):
    layers = Layers(nn)
    stem, grow = layers.conv(3, 32, 3), layers.deconv(32, 3, 4, 2)
    blocks = [(layers.conv(32, 32, 3), layers.conv(32, 32, 3)) for _ in range(6)]

    def model(x):
        x = nn.relu(stem(x))
        for first, second in blocks:
            x = second(nn.relu(first(x))) + x
        return grow(x)

    return model


def vocoder(nn):
    layers, stages = Layers(nn, rank=1), []
    stem, head = layers.conv(80, 256, 7), layers.conv(32, 1, 7)
    for width, stride in ((128, 8), (64, 8), (32, 4)):
        spans = (3, 1), (3, 2), (5, 2), (5, 6), (7, 3), (7, 12)
        dilated = [layers.conv(width, width, size, dilation=n) for size, n in spans]
        stages.append((layers.deconv(2 * width, width, 2 * stride, stride), dilated))

    def model(x):
        x = stem(x)
        for grow, dilated in stages:
            x = grow(nn.leaky_relu(x, 0.1))
            for layer in dilated:
                x = layer(nn.leaky_relu(x, 0.1)) + x
        return head(nn.leaky_relu(x, 0.1))

    return model


CASES = {
    "ResNet-18": (resnet18, (1, 3, 224, 224)),
    "ResNet-50": (resnet50, (1, 3, 224, 224)),
    "ResNet-50, batch 8": (resnet50, (8, 3, 224, 224)),
    "MobileNetV2": (mobilenet_v2, (1, 3, 224, 224)),
    "MobileNetV2, batch 8": (mobilenet_v2, (8, 3, 224, 224)),
    "U-Net, 1024x1024": (unet, (1, 1, 1024, 1024)),
    "upscaler, 360x640": (upscaler, (1, 3, 360, 640)),
    "vocoder, 2 s": (vocoder, (1, 80, 172)),
}
