"""Models that people run on large inputs, at their published depth and width.

As in `models.py`, weights are seeded, batch norms are folded, and any library's operations serve.
"""

import itertools

import numpy as np

from .models import Layers


def rrdbnet(nn):
    """Real-ESRGAN x4plus: 23 blocks of three dense blocks."""
    conv = Layers(nn).conv

    def dense_block():
        *growing, last = (conv(64 + 32 * i, 32 if i < 4 else 64, 3) for i in range(5))

        def block(x):
            features = [x, nn.leaky_relu(growing[0](x), 0.2)]
            for layer in growing[1:]:
                features.append(nn.leaky_relu(layer(nn.concat(features)), 0.2))
            return last(nn.concat(features)) * 0.2 + x

        return block

    stem, blocks = conv(3, 64, 3), [[dense_block() for _ in range(3)] for _ in range(23)]
    (trunk, *ups, fine), head = (conv(64, 64, 3) for _ in range(4)), conv(64, 3, 3)

    def model(x):
        first = x = stem(x)
        for a, b, c in blocks:
            x = c(b(a(x))) * 0.2 + x
        x = trunk(x) + first
        for layer in ups:
            x = nn.leaky_relu(layer(nn.upsample(x, 2)), 0.2)
        return head(nn.leaky_relu(fine(x), 0.2))

    return model


def srvgg(nn):
    """Real-ESRGAN's compact model for video, x4."""
    conv, slopes = Layers(nn).conv, np.linspace(0.1, 0.4, 64, dtype="f")
    layers, head = [conv(3, 64, 3), *(conv(64, 64, 3) for _ in range(16))], conv(64, 48, 3)

    def model(x):
        y = x
        for layer in layers:
            y = nn.prelu(layer(y), slopes)
        return nn.pixel_shuffle(head(y), 4) + nn.upsample(x, 4)

    return model


def resnet34_unet(nn):
    """The default U-Net of segmentation_models_pytorch."""
    conv = Layers(nn).conv

    def block(inputs, outputs):
        first, second = conv(inputs, outputs, 3, outputs // inputs), conv(outputs, outputs, 3)
        skip = conv(inputs, outputs, 1, 2) if outputs > inputs else lambda x: x
        return lambda x: nn.relu(second(nn.relu(first(x))) + skip(x))

    stem, head = conv(3, 64, 7, 2), conv(16, 2, 3)
    stages = [
        [block(*pair) for pair in itertools.pairwise([max(width // 2, 64), *[width] * depth])]
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3))
    ]
    widths = (768, 256), (384, 128), (192, 64), (128, 32), (32, 16)
    ups = [(conv(inputs, n, 3), conv(n, n, 3)) for inputs, n in widths]

    def model(x):
        skips = [nn.relu(stem(x))]
        x = nn.max_pool(skips[0], 3, 2, 1)
        for blocks in stages:
            for each in blocks:
                x = each(x)
            skips.append(x)
        skips.pop()
        for first, second in ups:
            x = nn.upsample(x, 2)
            x = nn.relu(second(nn.relu(first(nn.concat([x, skips.pop()]) if skips else x))))
        return head(x)

    return model


def taesd_decoder(nn):
    """The tiny decoder of Stable Diffusion's latents."""
    conv = Layers(nn).conv

    def block():
        a, b, c = (conv(64, 64, 3) for _ in range(3))
        return lambda x: nn.relu(c(nn.relu(b(nn.relu(a(x))))) + x)

    stem, last, head = conv(4, 64, 3), block(), conv(64, 3, 3)
    stages = [([block() for _ in range(3)], conv(64, 64, 3)) for _ in range(3)]

    def model(x):
        x = nn.relu(stem(x))
        for (a, b, c), layer in stages:
            x = layer(nn.upsample(c(b(a(x))), 2))
        return head(last(x))

    return model


def nnunet(nn):
    """The first four levels of nnU-Net on volumes, with an instance norm after every layer."""
    layers, widths = Layers(nn, rank=3), (32, 64, 128, 256)

    def twice(inputs, width, stride=1):
        first, second = layers.conv(inputs, width, 3, stride), layers.conv(width, width, 3)

        def finish(x):
            return nn.leaky_relu(nn.group_norm(x, width), 0.01)

        return lambda x: finish(second(finish(first(x))))

    downs = [twice(1, 32), *(twice(*pair, 2) for pair in itertools.pairwise(widths))]
    ups = [(layers.deconv(2 * n, n, 2, 2), twice(2 * n, n)) for n in widths[-2::-1]]
    head = layers.conv(32, 2, 1)

    def model(x):
        skips = []
        for down in downs:
            skips.append(x := down(x))
        skips.pop()
        for grow, merge in ups:
            x = merge(nn.concat([grow(x), skips.pop()]))
        return head(x)

    return model


CASES = {  # with an input's shape, and a budget in MiB
    "RRDBNet x4": (rrdbnet, (1, 3, 320, 320), 192),
    "SRVGG x4": (srvgg, (1, 3, 1080, 1920), 64),
    "ResNet-34 U-Net": (resnet34_unet, (1, 3, 2560, 2560), 256),
    "TAESD decoder": (taesd_decoder, (1, 4, 192, 192), 64),
    "nnU-Net": (nnunet, (1, 1, 128, 128, 128), 256),
}
