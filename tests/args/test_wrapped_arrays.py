"""Arrays as people hold them: scaled netCDF and NIfTI files, xarray objects, and wrappers."""

import subprocess
import sys

import dask.array as da
import netCDF4
import nibabel
import numpy as np
import pytest
import xarray as xr

import convws
from convws import nn

equal = np.testing.assert_array_equal

VALUES, SUMS, PAIR = np.array([[0.25, 0.5, 0.75, 1.5]]), [[0.75, 1.25, 2.25]], np.ones((1, 1, 2))
IMAGE = np.random.default_rng(0).integers(-3, 4, (1, 1, 40, 50)).astype("float32")
BOX = np.ones((1, 1, 5, 5), "float32")


def blur(x, **settings):
    return convws.conv(x, BOX, padding=2, algorithm="implicit", **settings)


class Wrapper:
    def __init__(self, array, dtype=None, read=lambda part: part):
        self.array, self.shape, self.read = array, array.shape, read
        self.dtype = np.dtype(dtype or array.dtype)

    def __getitem__(self, index):
        return self.read(self.array[index])

    def __setitem__(self, index, values):
        self.array[index] = values


@pytest.fixture
def dataset(tmp_path):
    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        for name, size in (("channel", 1), ("time", 4), ("later", 3)):
            file.createDimension(name, size)
        for name, axis in (("x", "time"), ("out", "later")):
            variable = file.createVariable(name, "i2", ("channel", axis), fill_value=-999)
            variable.scale_factor = 0.25
        file["x"][:] = VALUES
        yield file


@pytest.fixture(params=["wrapper", "netCDF4", "nibabel", "xarray over netCDF4"])
def scaled(request, tmp_path):
    """Holds `VALUES` as int16."""
    if request.param == "wrapper":
        yield Wrapper(VALUES, "int16")
    elif request.param == "nibabel":
        image = nibabel.Nifti1Image((4 * VALUES).astype("int16"), np.eye(4))
        image.header.set_slope_inter(0.25, 0)
        image.to_filename(tmp_path / "scan.nii")
        yield nibabel.load(tmp_path / "scan.nii").dataobj
    elif request.param == "netCDF4":
        yield request.getfixturevalue("dataset")["x"]
    else:
        packed = {"x": {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -999}}
        xr.Dataset({"x": (("a", "b"), VALUES)}).to_netcdf(tmp_path / "x.nc", encoding=packed)
        with xr.open_dataset(tmp_path / "x.nc") as opened:
            yield opened["x"]


def test_scaled_values_are_not_truncated(scaled):
    equal(convws.conv(scaled, PAIR), SUMS)
    equal(convws.Conv(PAIR.astype(int))(scaled), SUMS)
    equal(nn.relu(scaled), VALUES)
    equal(convws.conv_backward(np.ones((1, 3)), scaled, PAIR).w, [[[1.5, 2.75]]])
    equal(convws.conv_backward(scaled, (1, 5), PAIR, needs=["bias"]).bias, [3])


def test_a_scaled_out_is_given_floats(dataset):
    convws.conv(dataset["x"], PAIR, out=dataset["out"])
    equal(dataset["out"][:], SUMS)


def test_missing_values_are_refused(dataset):
    dataset["x"][0, 2] = np.ma.masked
    with pytest.raises(TypeError, match="masked"):
        convws.conv(dataset["x"], PAIR)


def test_two_handles_on_one_variable(dataset):
    dataset.sync()
    with netCDF4.Dataset(dataset.filepath(), "a") as again, pytest.raises(ValueError, match="same"):
        convws.conv(dataset["x"], np.ones((1, 1, 1)), out=again["x"])


def test_a_slice_that_breaks_its_promise_is_refused():
    late_floats = Wrapper(VALUES, "int16", lambda part: part if part.size else part.astype("int16"))
    with pytest.raises(TypeError, match="would not survive"):
        convws.conv(late_floats, PAIR)
    with pytest.raises(ValueError, match="should have shape"):
        convws.conv(Wrapper(VALUES, read=lambda part: part[:, :1]), PAIR)
    lazy = da.from_array(VALUES, chunks=2).map_blocks(lambda part: part, dtype="int16")
    with pytest.raises(TypeError, match="would not survive"):
        convws.conv(lazy, PAIR).compute()
    with pytest.raises(TypeError, match="would not survive"):
        convws.conv_backward(np.ones((1, 3)), lazy, PAIR)


@pytest.mark.parametrize(
    "wrap", [xr.DataArray, Wrapper, lambda array: xr.DataArray(array).variable]
)
def test_overlap_is_seen_through_a_wrapper(wrap):
    both = np.concatenate([IMAGE, IMAGE])
    x, other = both[:1], both[1:]
    for source, out in ((wrap(x), x), (x, wrap(x)), (wrap(x), wrap(x))):
        with pytest.raises(ValueError, match="overlaps"):
            blur(source, out=out)
    equal(x, IMAGE)
    out = wrap(other)
    assert blur(wrap(x), out=out) is out
    equal(other, blur(IMAGE))


def test_every_operand_may_be_a_data_array():
    x, w, bias = map(xr.DataArray, (IMAGE, BOX, np.ones(1, "float32")))
    expected = convws.conv(IMAGE, BOX, bias.values)
    equal(convws.conv(x, w, bias), expected, strict=True)
    equal(convws.Conv(w, bias)(x), expected, strict=True)
    assert convws.plan_conv(x, w) == convws.plan_conv(IMAGE, BOX)
    ours = convws.conv_backward(xr.DataArray(expected), x, w)
    equal(ours.w, convws.conv_backward(expected, IMAGE, BOX).w)
    net, out = convws.Network(nn.relu, IMAGE.shape), xr.zeros_like(x)
    assert net(x, out=out) is out
    equal(out, IMAGE.clip(0))
    with pytest.raises(ValueError, match="overlaps"):
        net(x, out=x)


def test_a_data_array_over_dask_is_that_dask_array():
    reads = []

    def read(part):
        reads.append(part.shape)
        return part

    lazy = da.from_array(IMAGE, chunks=20).map_blocks(read, meta=IMAGE[:0])
    y = blur(xr.DataArray(lazy))
    assert isinstance(y, da.Array)
    assert reads == []
    equal(y.compute(), blur(IMAGE))
    assert len(reads) == lazy.npartitions
    with pytest.raises(TypeError, match="Dask"):
        blur(IMAGE, out=xr.DataArray(lazy))


def test_a_lazy_gradient_in_a_data_array_on_a_limited_pool():
    pool = convws.WorkspacePool(limit_mb=0.12)
    gradient = xr.DataArray(blur(da.from_array(IMAGE, chunks=20), pool=pool, workspace_mb=0))
    ours = convws.conv_backward(gradient, IMAGE, BOX, padding=2, pool=pool, workspace_mb=0)
    equal(ours.bias, blur(IMAGE).sum())


@pytest.mark.slow
def test_dask_with_query_planning_gets_its_own_class():
    program = """
import dask, numpy as np
dask.config.set({"array.query-planning": True})
import dask.array as da, convws
x = da.from_array(np.arange(24.0).reshape(1, 24), chunks=5)[:, 2:].rechunk((1, 7)) * 2
y = convws.conv(x, np.ones((1, 1, 3)), padding=1)
assert type(y) is type(x) is not da.core.Array
expected = convws.conv(x.compute(), np.ones((1, 1, 3)), padding=1) + x.compute()
assert np.array_equal((y + x).compute(), expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=180)
