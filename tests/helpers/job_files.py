"""The files that docs/jobs.md reads, and a check of those that it writes."""

from pathlib import Path

import numpy as np
import onnx
import rasterio
import tifffile
import zarr
from PIL import Image
from scipy import ndimage

from onnx_models import make_model

RNG = np.random.default_rng(0)
VOLUME = RNG.integers(0, 4000, (21, 45, 38), "uint16")
SCENE = RNG.integers(-900, 900, (3, 70, 90), "int16")
SCENE[:, 20:30, 40:55] = NODATA = -9999
_UNET = """d = Conv<strides=[2,2,2], pads=[1,1,1,1,1,1]>(x, w)
    u = ConvTranspose<strides=[2,2,2]>(d, v) y = Add(u, x)"""
_UPSCALER = "c = Conv<pads=[1,1,1,1]>(x, w) y = DepthToSpace<blocksize=2>(c)"


def make():
    weights = {"w": (4, 1, 3, 3, 3), "v": (4, 3, 2, 2, 2)}
    onnx.save(make_model(_UNET, (1, 1, "d", "h", "w"), **weights), "unet3d.onnx")
    onnx.save(make_model(_UPSCALER, (1, 3, "h", "w"), w=(12, 3, 3, 3)), "upscaler.onnx")
    zarr.create_array("cells.zarr", data=VOLUME, chunks=(8, 16, 16))
    tifffile.imwrite("cells.ome.tif", VOLUME, tile=(16, 16), metadata={"axes": "ZYX"})
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    with rasterio.open(
        "scene.tif", "w", "GTiff", 90, 70, 3, dtype="int16", nodata=NODATA, **place
    ) as file:
        file.write(SCENE)
    Path("photos").mkdir()
    for name, shape in (("wide", (30, 47, 3)), ("grey", (41, 20))):
        Image.fromarray(RNG.integers(0, 256, shape, "uint8")).save(f"photos/{name}.jpg")


def check(page):
    """The page's own models, called on whole arrays, give the answers."""
    wanted = page["segment"](VOLUME.astype("f"))
    assert len(np.unique(wanted)) == 3
    for found in (zarr.open_array("labels.zarr")[...], tifffile.imread("labels.ome.tif")):
        assert np.mean(found == wanted) > 0.999

    valid = SCENE != NODATA
    sums, weights = (ndimage.gaussian_filter(1.0 * valid * x, (0, 2, 2)) for x in (SCENE, 1))
    scores = page["land_cover"](np.where(valid, sums / weights, 0)[None])
    with rasterio.open("classes.tif") as file:
        assert file.crs == "EPSG:32633"
        assert np.mean(file.read() == np.where(valid[:1], scores.argmax(1), 255)) > 0.999

    for name in ("wide", "grey"):
        with Image.open(f"photos/{name}.jpg") as photo, Image.open(f"photos/{name}.png") as large:
            assert np.mean(page["upscale"](np.asarray(photo.convert("RGB"))) == large) > 0.999
