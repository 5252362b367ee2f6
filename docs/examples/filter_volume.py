"""Smooth a 16-bit volume on disk into another file, with 4 MiB of scratch memory."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

import convws

SHAPE = (1, 64, 256, 256)  # one channel, then depth, height and width


def write_noisy_volume(path):
    volume, rng = open_memmap(path, "w+", np.uint16, SHAPE), np.random.default_rng(0)
    for plane in volume[0]:
        plane[...] = rng.poisson(1000, plane.shape)
    volume.flush()


def smooth(source, target):
    taps = np.array([0.25, 0.5, 0.25], np.float32)
    kernel = np.einsum("i,j,k->ijk", taps, taps, taps)[None, None]
    layer = convws.Conv(kernel, padding="same", padding_mode="reflect", workspace_mb=4)

    volume = np.load(source, mmap_mode="r")
    result = open_memmap(target, "w+", np.float32, volume.shape)
    print(layer.plan(volume))
    layer(volume, out=result)
    result.flush()
    print(f"noise in one plane: {volume[0, 32].std():.1f} before, {result[0, 32].std():.1f} after")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw.npy")
        write_noisy_volume(raw)
        smooth(raw, Path(folder, "smooth.npy"))
