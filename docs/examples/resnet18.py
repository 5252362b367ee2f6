"""Classify an image with a pretrained ResNet-18, in 16 MB of working memory.

Needs huggingface_hub and safetensors, and Pillow to read an image.
"""

import argparse

import numpy as np

import convws
from convws import nn


def pretrained():
    """A source of the published weights, each batch norm folded into the layer before it."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def weights(name, shape):
        w = state[f"{name}.weight"].reshape(shape)
        if name == "fc":
            return w, state["fc.bias"]
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
        return w * scale[:, None, None, None], bias

    return weights


def untrained():
    rng = np.random.default_rng(0)
    return lambda name, shape: (
        rng.standard_normal(shape, "f") / np.prod(shape[1:], dtype="f") ** 0.5,
        None,
    )


def resnet18(weights):
    def conv(name, c_in, c_out, size, stride=1):
        return convws.Conv(*weights(name, (c_out, c_in, size, size)), stride, size // 2)

    def block(name, c_in, c_out):
        stride = c_out // c_in
        first = conv(f"{name}.conv1", c_in, c_out, 3, stride)
        second = conv(f"{name}.conv2", c_out, c_out, 3)
        skip = conv(f"{name}.downsample.0", c_in, c_out, 1, stride) if stride > 1 else lambda x: x
        return lambda x: nn.relu(second(nn.relu(first(x))) + skip(x))

    stem, head = conv("conv1", 3, 64, 7, 2), conv("fc", 512, 1000, 1)
    blocks = []
    for stage, (c_in, c_out) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        blocks += [block(f"layer{stage}.0", c_in, c_out), block(f"layer{stage}.1", c_out, c_out)]

    def model(x):
        x = nn.max_pool(nn.relu(stem(x)), 3, 2, 1)
        for residual in blocks:
            x = residual(x)
        return head(nn.global_avg_pool(x))

    return model


def load_image(path):
    if path is None:
        pixels = np.random.default_rng(0).random((224, 224, 3))
    else:
        from PIL import Image, ImageOps

        pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # ImageNet's statistics
    return pixels.transpose(2, 0, 1)[None].astype("float32")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="an image file; by default, seeded noise")
    parser.add_argument("--random", action="store_true", help="random weights, no download")
    args = parser.parse_args()
    x = load_image(args.image)
    model = resnet18(untrained() if args.random else pretrained())
    net = convws.Network(model, x.shape, workspace_mb=16)
    print(net)
    logits = net(x).ravel()
    for index in np.argsort(-logits)[:5]:
        print(f"ImageNet class {index}: logit {logits[index]:.3f}")
