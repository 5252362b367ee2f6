"""Classify an image with a ResNet, or any ImageNet model, in 16 MiB of working memory.

Needs the extra `onnx`, and Pillow to read an image. With timm, this writes a pretrained file:

    model = timm.create_model("resnet18", pretrained=True).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), "resnet.onnx")
"""

import argparse

import numpy as np

import convws


def load_image(path):
    if path is None:
        pixels = np.random.default_rng(0).random((224, 224, 3))
    else:
        from PIL import Image, ImageOps

        pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # ImageNet's statistics
    return pixels.transpose(2, 0, 1)[None]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="an ONNX file")
parser.add_argument("image", nargs="?", help="an image file; by default, seeded noise")
arguments = parser.parse_args()

net = convws.Network.from_onnx(arguments.model, workspace_mb=16)
logits = net(load_image(arguments.image)).ravel()
print(net)

for index in np.argsort(-logits)[:5]:
    print(f"ImageNet class {index}: logit {logits[index]:.3f}")
