"""Run a U-Net from one Zarr array to another, in 8 MiB and with no seams."""

import tempfile

import numpy as np
import zarr

import convws
from convws import nn

rng = np.random.default_rng(0)


def weights(*shape):
    return rng.standard_normal(shape, "float32") / 6


encode = convws.Conv(weights(16, 1, 3, 3), padding=1)
middle = convws.Conv(weights(32, 16, 3, 3), padding=1)
up = convws.Deconv(weights(32, 16, 2, 2), stride=2)
decode = convws.Conv(weights(1, 32, 3, 3), padding=1)


def unet(x):
    skip = nn.relu(encode(x / 65535))
    low = nn.relu(middle(nn.max_pool(skip, 2)))
    return nn.sigmoid(decode(nn.concat([skip, up(low)])))


net = convws.Network(unet, (1, 1, None, None), workspace_mb=8)  # or Network.from_onnx(path, ...)

with tempfile.TemporaryDirectory() as folder:
    layout = {"shape": (1, 1, 900, 1300), "chunks": (1, 1, 128, 128)}
    scan = zarr.create_array(f"{folder}/scan.zarr", dtype="uint16", **layout)
    mask = zarr.create_array(f"{folder}/mask.zarr", dtype="float32", **layout)
    scan[...] = rng.integers(0, 2**16, scan.shape, "uint16")

    net(scan, out=mask)
    print(net)

    # The function itself takes the whole image at once, and some 400 MB.
    np.testing.assert_allclose(mask[...], unet(scan[...].astype("float32")), atol=1e-4)
