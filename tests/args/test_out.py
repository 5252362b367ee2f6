"""The result reaches `out`'s file whole, or nothing is written: every case, by every entry point.

A case is a function of a `Files`, which returns `x` and `out`.
"""

import contextlib
import io
import mmap
import os
import sys
import tempfile
import warnings

import dask
import dask.array as da
import h5py
import netCDF4
import nibabel
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.ndimage
import xarray as xr
import zarr
from zarr.storage import LocalStore, LoggingStore, MemoryStore, WrapperStore, ZipStore

import convws
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws.compat import ndimage
from fuzz_filters import Sliced

equal = np.testing.assert_array_equal

SHAPE, CHUNKS, AXES = (1, 1, 160, 192), (1, 1, 80, 64), ("n", "c", "h", "w")
BOX, BUDGET = np.ones((1, 1, 3, 3), "float32"), {"workspace_mb": 0.1}
IMAGE = np.random.default_rng(0).integers(1, 4, SHAPE).astype("float32")
OLD = np.full(SHAPE, 7, "float32")  # what `out` holds at first
BRIGHT = IMAGE.copy()
BRIGHT[..., -3:, -3:] = 100  # only the last tile has a sum of 900


def box_sums(x):
    return scipy.ndimage.correlate(x, BOX, mode="constant")


LAYER = convws.Conv(BOX, padding=1, **BUDGET)
ENTRIES = {
    "conv": lambda x, out: convws.conv(x, BOX, padding=1, out=out, **BUDGET),
    "deconv": lambda x, out: convws.deconv(x, BOX, padding=1, out=out, **BUDGET),
    "layer": lambda x, out: LAYER(x, out=out),
    "network": lambda x, out: convws.Network(LAYER, SHAPE, **BUDGET)(x, out=out),
    "ndimage": lambda x, out: ndimage.correlate(x, BOX, out, "constant", **BUDGET),
}
entries = pytest.mark.parametrize("entry", ENTRIES)


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


class Files(contextlib.ExitStack):
    """Makes files in the current directory, where "x" holds `IMAGE` and "y" holds `OLD`."""

    def zarr(self, store="data.zarr", **options):
        group = zarr.create_group(store)
        for name, values in (("x", IMAGE), ("y", OLD)):
            group.create_array(name, data=values, chunks=CHUNKS, dimension_names=AXES, **options)
        return group

    def hdf5(self, file="data.h5"):
        opened = self.enter_context(h5py.File(file, "w"))
        for name, values in (("x", IMAGE), ("y", OLD)):
            opened.create_dataset(name, data=values, chunks=CHUNKS)
        return opened

    def netcdf(self, mode="a", format="NETCDF4", dtype="f4", fill_value=None, **attributes):
        with netCDF4.Dataset("data.nc", "w", format=format) as file:
            for axis, size in zip(AXES, SHAPE):
                file.createDimension(axis, size)
            file.createVariable("x", "f4", AXES)[:] = IMAGE
            file.createVariable("y", dtype, AXES, fill_value=fill_value).setncatts(attributes)
            file["y"][:] = OLD
        return mode and self.enter_context(netCDF4.Dataset("data.nc", mode))

    def xarray(self, path="data.nc", **options):
        if path.endswith(".zarr"):
            options |= {"engine": "zarr", "consolidated": False}
        return self.enter_context(xr.open_dataset(path, **options))

    def xarray_of_netcdf(self, **options):
        self.netcdf(None, **options)
        return self.xarray(mode="a")

    def map(self, mode="r+", values=IMAGE):
        np.save("data.npy", values)
        return np.load("data.npy", mode)

    def nifti(self):
        nibabel.Nifti1Image(IMAGE, np.eye(4)).to_filename("data.nii")
        return nibabel.load("data.nii").dataobj

    def filtered_zarr(self, filters, zarr_format=2, dtype="f4", **options):
        with warnings.catch_warnings(action="ignore"):  # that numcodecs is not in format 3
            filters = filters() if callable(filters) else filters
            options |= {"filters": filters, "zarr_format": zarr_format, "chunks": CHUNKS}
            return zarr.create_array("packed.zarr", data=OLD.astype(dtype), **options)

    def scaleoffset(self, dtype, digits):
        file = self.enter_context(h5py.File("packed.h5", "w", rdcc_nbytes=0))
        return file.create_dataset("y", data=OLD.astype(dtype), chunks=CHUNKS, scaleoffset=digits)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Files() as made:
        yield made


class Plane:
    """One of the arrays along a stored array's first axis."""

    def __init__(self, array, number):
        self.array, self.number = array, number
        self.shape, self.dtype = array.shape[1:], array.dtype

    def __getitem__(self, index):
        return np.array(self.array[self.number, *index])

    def __setitem__(self, index, values):
        self.array[self.number, *index] = values


class Member(Plane):
    """One of the arrays in a dictionary or a file."""

    def __init__(self, arrays, name):
        self.arrays, self.name, self.shape, self.dtype = arrays, name, SHAPE, IMAGE.dtype

    def __getitem__(self, index):
        return np.array(self.arrays[self.name][index])

    def __setitem__(self, index, values):
        self.arrays[self.name][index] = values


def wrapped(array):
    return Sliced(array, CHUNKS)


def planes(first, second):
    stack = zarr.create_array({}, data=np.stack([IMAGE, OLD]), chunks=(1, *CHUNKS))
    return Plane(stack, first), Plane(stack, second)


def read(array):
    return np.array(array[(slice(None),) * len(SHAPE)])


def cached(variable):
    equal(variable.values, OLD)  # after which xarray answers from its copy
    return variable


def is_lazy(x):
    return dask.is_dask_collection(x)


LOSES_WRITES = {
    "xarray over netCDF": lambda f: f.xarray_of_netcdf()["y"],
    "xarray over packed netCDF": lambda f: f.xarray_of_netcdf(dtype="i2", scale_factor=0.5)["y"],
    "xarray over Zarr": lambda f: f.zarr() and f.xarray("data.zarr")["y"],
    "xarray without a cache": lambda f: f.netcdf(None) or f.xarray(mode="a", cache=False)["y"],
    "xarray that was read once": lambda f: cached(f.xarray_of_netcdf()["y"]),
    "xarray's Variable": lambda f: f.xarray_of_netcdf()["y"].variable,
    "xarray's lazy view": lambda f: f.xarray_of_netcdf()["y"].isel(h=slice(None, None, -1)),
    "xarray's transposed view": lambda f: f.xarray_of_netcdf()["y"].transpose("c", "n", ...),
    "xarray over SciPy": lambda f: (
        f.netcdf(None, "NETCDF3_CLASSIC") or f.xarray(engine="scipy", mode="a")["y"]
    ),
    "a wrapper of xarray": lambda f: wrapped(f.xarray_of_netcdf()["y"]),
    "nibabel's proxy": lambda f: f.nifti(),
    "read-only netCDF-4": lambda f: f.netcdf("r")["y"],
    "read-only netCDF-3": lambda f: f.netcdf("r", "NETCDF3_CLASSIC")["y"],
    "a wrapper of read-only netCDF": lambda f: wrapped(f.netcdf("r")["y"]),
    "read-only Zarr": lambda f: f.zarr() and zarr.open_array("data.zarr/y", mode="r"),
    "h5py's cast view": lambda f: f.hdf5()["y"].astype("f8"),
}


@entries
@cases(LOSES_WRITES)
def test_an_out_that_would_lose_the_result_is_refused(entry, case, files):
    out = case(files)
    before = read(out)
    with pytest.raises(ValueError, match=r"^out (is|must be writable)"):
        ENTRIES[entry](IMAGE, out)
    equal(read(out), before)


@entries
@pytest.mark.parametrize("wrap", [lambda lazy: lazy, xr.DataArray, wrapped])
def test_dask_is_no_out(entry, wrap, files):
    with pytest.raises(TypeError, match="Dask"):
        ENTRIES[entry](IMAGE, wrap(da.from_zarr(files.zarr()["y"])))


class Copied:
    """Gives NumPy a copy of its values, as a TensorStore does."""

    def __array__(self, dtype=None, copy=None):
        return OLD.copy()


@entries
def test_an_out_that_only_converts_to_an_array_is_refused(entry, files):
    files.netcdf(None, "NETCDF3_CLASSIC")
    variable = files.enter_context(scipy.io.netcdf_file("data.nc", "a")).variables["y"]
    for out in (Copied(), variable):
        with pytest.raises(TypeError, match=type(out).__name__):
            ENTRIES[entry](IMAGE, out)
    equal(ENTRIES[entry](IMAGE, variable.data), box_sums(IMAGE))


def test_ndimage_takes_the_outputs_and_masks_that_scipy_takes():
    masked, memory = np.ma.masked_equal(IMAGE, 1), OLD.copy()
    equal(ENTRIES["ndimage"](masked, None), box_sums(masked), strict=True)
    equal(ENTRIES["ndimage"](IMAGE, OLD.tolist()), box_sums(IMAGE))
    for out in (memoryview(memory), np.ma.masked_array(memory, masked.mask), xr.DataArray(memory)):
        memory[:] = OLD
        ENTRIES["ndimage"](masked, out)
        equal(memory, box_sums(IMAGE))


def and_zarr(reopen):
    """Make a case whose `out` is a member of a group, and whose `x` is `reopen(files, out)`."""

    def case(files):
        out = files.zarr()["x"]
        return reopen(files, out), out

    return case


def zarr_at(path):
    return and_zarr(lambda f, z: zarr.open_array(path.format(os.getcwd()), mode="r"))


def zarr_in(make_store):
    return and_zarr(lambda f, z: zarr.open_array(make_store(LocalStore("data.zarr")), path="x"))


def linked(link, source, name):
    link(source, name)
    return name


def in_memory_store(files):
    out = files.zarr(chunks := {})["x"]
    return zarr.open_array(MemoryStore(chunks), path="x", mode="r"), out


def in_zip(files):
    with ZipStore("data.zip", mode="w") as store:
        files.zarr(store)
    stores = (files.enter_context(ZipStore("data.zip", mode=mode)) for mode in "ra")
    files.enter_context(warnings.catch_warnings(action="ignore"))  # of rewritten members
    return [
        zarr.open_array(store, path="x", mode="r" if store.read_only else "r+") for store in stores
    ]


def and_hdf5(reopen):
    def case(files):
        file = files.hdf5()
        return reopen(files, file), file["x"]

    return case


def hard_link(files, file):
    file["other"] = file["x"]
    return file["other"]


def and_netcdf(reopen, **options):
    def case(files):
        out = files.netcdf(**options)["x"]
        return reopen(files, out), out

    return case


def netcdf_and_h5py(reopen):
    def case(files):
        files.netcdf(None)
        x = reopen(files)
        return x, files.enter_context(h5py.File("data.nc", "r+", locking=False))["x"]

    return case


def linked_maps(files):
    out = files.map()
    return np.load(linked(os.link, "data.npy", "link.npy"), "r"), out


def bare_map(files):
    """Map a file with no `np.memmap` to name it, from a later page than its start."""
    if sys.platform != "linux":
        pytest.skip("only Linux lists a process's maps")
    start = mmap.ALLOCATIONGRANULARITY
    out = np.memmap("data", "f4", "w+", start, SHAPE)
    out[:] = IMAGE
    with open("data", "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=start)
    return np.frombuffer(memory, "f4").reshape(SHAPE), out


def wrapped_twice(array):
    return wrapped(array), wrapped(array)


ONE_ARRAY = {
    "Zarr by URL": zarr_at("file://{}/data.zarr/x"),
    "Zarr by a cached URL": zarr_at("simplecache::file://{}/data.zarr/x"),
    "Zarr by absolute path": zarr_at("{}/data.zarr/x"),
    "Zarr by a roundabout path": zarr_at("./data.zarr/y/../x/"),
    "Zarr by symlink": and_zarr(
        lambda f, z: zarr.open_group(linked(os.symlink, "data.zarr", "link"))["x"]
    ),
    "Zarr in a wrapper store": zarr_in(WrapperStore),
    "Zarr in two wrapper stores": zarr_in(lambda s: LoggingStore(WrapperStore(s), "ERROR")),
    "Zarr in memory": in_memory_store,
    "Zarr in a zip file": in_zip,
    "Zarr in a wrapper": and_zarr(lambda f, z: wrapped(z)),
    "Zarr in xarray": and_zarr(lambda f, z: f.xarray("data.zarr")["x"]),
    "Zarr in xarray, sliced and transposed": and_zarr(
        lambda f, z: f.xarray("data.zarr")["x"].transpose("c", "n", ...)[..., ::-1][..., ::-1]
    ),
    "Zarr in xarray and Dask": and_zarr(lambda f, z: f.xarray("data.zarr", chunks={})["x"]),
    "Zarr in Dask": and_zarr(lambda f, z: da.from_zarr(z)),
    "Zarr in Dask, by path": and_zarr(lambda f, z: da.from_zarr("data.zarr/x")),
    "Zarr in Dask, inline": and_zarr(lambda f, z: da.from_zarr(z, inline_array=True)),
    "Zarr under Dask's operations": and_zarr(
        lambda f, z: dask.optimize((da.from_zarr(z).rechunk(50) * 2 - IMAGE)[:, :1])[0]
    ),
    "Zarr under a lazy convolution": and_zarr(
        lambda f, z: convws.conv(da.from_zarr(z), BOX[..., :1, :1])
    ),
    "HDF5 by hard link": and_hdf5(hard_link),
    "HDF5 opened twice": and_hdf5(lambda f, h: f.enter_context(h5py.File("./data.h5", "r+"))["x"]),
    "HDF5 in a cast view": and_hdf5(lambda f, h: h["x"].astype("f4")),
    "HDF5 in Dask": and_hdf5(lambda f, h: da.from_array(h["x"], CHUNKS) + 0),
    "HDF5 in a file object": lambda f: (lambda h: (h["x"], h["/x"]))(f.hdf5(io.BytesIO())),
    "netCDF in xarray": and_netcdf(lambda f, v: f.xarray(mode="a")["x"]),
    "netCDF in xarray and Dask": and_netcdf(lambda f, v: f.xarray(mode="a", chunks={})["x"]),
    "netCDF-3 in xarray over SciPy": and_netcdf(
        lambda f, v: f.xarray(engine="scipy")["x"], format="NETCDF3_CLASSIC"
    ),
    "netCDF and h5py": netcdf_and_h5py(lambda f: f.enter_context(netCDF4.Dataset("data.nc"))["x"]),
    "xarray and h5py": netcdf_and_h5py(lambda f: f.xarray()["x"]),
    "maps by hard link": linked_maps,
    "a map with no name": bare_map,
    "a copy-on-write map of out": lambda f: (f.map("c"), np.load("data.npy", "r+")),
    "a map in a wrapper": lambda f: (wrapped(f.map("r")), np.load("data.npy", "r+")),
    "memory in two wrappers": lambda f: wrapped_twice(IMAGE.copy()),
}


@entries
@cases(ONE_ARRAY)
def test_two_handles_on_one_array(entry, case, files):
    x, out = case(files)
    if entry == "ndimage" and not is_lazy(x):  # which works in place
        assert ENTRIES[entry](x, out) is out
        equal(read(out), box_sums(IMAGE))
        return
    refusal = "must be None" if is_lazy(x) and entry != "network" else "same out-of-core|overlaps"
    with pytest.raises(ValueError, match=refusal):
        ENTRIES[entry](x, out)
    equal(read(out), IMAGE)


def virtual(files, file):
    layout = h5py.VirtualLayout(SHAPE, "f4")
    layout[...] = h5py.VirtualSource(file["x"])
    return file.create_virtual_dataset("view", layout)


def proxy_and_map(files):
    proxy = files.nifti()
    return proxy, np.memmap("data.nii", "f4", "r+", proxy.offset, SHAPE, "F")


def by_closure(files, z):
    def block(block_info=None):
        return z[tuple(slice(*ends) for ends in block_info[None]["array-location"])]

    return da.map_blocks(block, chunks=da.from_zarr(z).chunks, meta=IMAGE[:0, :0, :0, :0])


def pair(arrays, wrap=lambda array: array):
    return wrap(arrays["x"]), arrays["y"]


def members(arrays, out):
    return Member(arrays, "x"), Member(arrays, out)


def beside_a_closed_file(files):
    x = wrapped(IMAGE)
    with Files() as closed:
        x.others = [closed.hdf5()["x"], closed.netcdf()["x"]]
    return x, files.zarr()["y"]


class Reopened(Member):
    """Holds only a path, and opens it for each slice."""

    def __getitem__(self, index):
        return zarr.open_group(self.arrays, mode="r")[self.name][index]


def half_in_dask(files):
    both = np.concatenate([IMAGE, OLD])
    return da.from_delayed(dask.delayed(both, name="held"), both.shape, both.dtype)[:1], both[1:]


def one_name_in_two_directories(files):
    x = files.hdf5()["x"]
    os.mkdir("other")
    os.chdir("other")
    return x, files.hdf5()["x"]


def anonymous_maps(files):
    x, out = (np.ndarray(SHAPE, "f4", mmap.mmap(-1, IMAGE.nbytes)) for _ in range(2))
    x[:] = IMAGE
    return x, out


def with_its_path(array):
    wrapper = wrapped(array)
    wrapper.file, wrapper.path = array.file, array.file.filename
    return wrapper


def member_and_array(group):
    return Member(group, "x"), group["x"]


WRITTEN = {
    "Zarr's members": lambda f: pair(f.zarr()),
    "Zarr's members in memory": lambda f: pair(f.zarr({})),
    "two stores in memory": lambda f: (f.zarr({})["x"], f.zarr({})["x"]),
    "Zarr's members by URL": lambda f: (
        f.zarr() and pair(zarr.open_group(f"file://{os.getcwd()}/data.zarr", mode="r+"))
    ),
    "Zarr's members, one in Dask": lambda f: pair(f.zarr(), da.from_zarr),
    "Zarr's members, one in xarray": lambda f: (f.zarr()["y"], f.xarray("data.zarr")["x"])[::-1],
    "HDF5's members": lambda f: pair(f.hdf5()),
    "HDF5's members, one in Dask": lambda f: pair(f.hdf5(), da.from_array),
    "netCDF's members": lambda f: pair(f.netcdf()),
    "netCDF-3's members": lambda f: pair(f.netcdf(format="NETCDF3_CLASSIC")),
    "netCDF's members, one in xarray": lambda f: (f.netcdf()["y"], f.xarray(mode="a")["x"])[::-1],
    "netCDF's members in wrappers": lambda f: members(f.netcdf(), "y"),
    "loaded xarray": lambda f: pair(f.xarray_of_netcdf(dtype="i2", scale_factor=0.5).load()),
    "a copy-on-write x": lambda f: (f.map("c"), OLD.copy()),
    "a copy-on-write out": lambda f: (f.map("r"), np.load("data.npy", "c")),
    "two anonymous maps": anonymous_maps,
    "the other half of what Dask holds": half_in_dask,
    "one name in two directories": one_name_in_two_directories,
    "a wrapper that also holds its file": lambda f: pair(f.hdf5(), with_its_path),
    "two planes of one array": lambda f: planes(0, 1),
    "a dictionary's members": lambda f: members(dict(f.zarr().arrays()), "y"),
    "a wrapper that holds closed files": beside_a_closed_file,
    # In these `out` is what `x` reads, but that cannot be told for sure.
    "one plane twice": lambda f: planes(0, 0),
    "a dictionary's member twice": lambda f: members(dict(f.zarr().arrays()), "x"),
    "a wrapper of an HDF5 file": lambda f: member_and_array(f.hdf5()),
    "a wrapper of a netCDF file": lambda f: member_and_array(f.netcdf()),
    "a wrapper of a Zarr group": lambda f: member_and_array(f.zarr()),
    "a wrapper of a group in memory": lambda f: member_and_array(f.zarr({})),
    "a wrapper of a path": and_zarr(lambda f, z: Reopened("data.zarr", "x")),
    "HDF5's virtual dataset": and_hdf5(virtual),
    "nibabel's proxy and a map": proxy_and_map,
    "Zarr in a task's closure": and_zarr(by_closure),
}


@entries
@cases(WRITTEN)
def test_the_result_reaches_out(entry, case, files):
    x, out = case(files)
    if is_lazy(x) and entry != "network":
        with pytest.raises(ValueError, match="must be None"):
            ENTRIES[entry](x, out)
    else:
        ENTRIES[entry](x, out)
        equal(read(out), box_sums(IMAGE))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_dask_over_the_memory_of_out(is_mapped, files):
    out = files.map() if is_mapped else IMAGE.copy()
    lazy = da.from_delayed(dask.delayed(out, name="held"), SHAPE, out.dtype).rechunk(CHUNKS)
    with pytest.raises(ValueError, match="overlaps x"):
        ENTRIES["network"](lazy, out)
    with contextlib.suppress(ValueError):  # newer versions of Dask take a copy
        ENTRIES["network"](da.from_array(out, CHUNKS), out)
    assert np.array_equal(out, IMAGE) or np.array_equal(out, box_sums(IMAGE))


def hundredths(dtype="f4", astype="i2"):
    return {"offset": 0, "scale": 100, "dtype": dtype, "astype": astype}


def format_3_filters():
    return [zarr.codecs.numcodecs.FixedScaleOffset(**hundredths())]


# Each holds the sums of `IMAGE`, but not those of `BRIGHT`.
PACKED = {
    "netCDF": lambda f: f.netcdf(dtype="i2", scale_factor=0.01)["y"],
    "netCDF-3": lambda f: f.netcdf(format="NETCDF3_CLASSIC", dtype="i2", scale_factor=0.01)["y"],
    "netCDF with an offset": lambda f: f.netcdf(dtype="i1", add_offset=100.0)["y"],
    "unsigned netCDF": lambda f: f.netcdf(dtype="i1", scale_factor=0.125, _Unsigned="true")["y"],
    "netCDF's fill value": lambda f: f.netcdf(dtype="i2", fill_value=1800, scale_factor=0.5)["y"],
    "netCDF in a wrapper": lambda f: wrapped(f.netcdf(dtype="i2", scale_factor=0.01)["y"]),
    "FixedScaleOffset": lambda f: f.filtered_zarr([numcodecs.FixedScaleOffset(**hundredths())]),
    "FixedScaleOffset in format 3": lambda f: f.filtered_zarr(format_3_filters, 3),
    "FixedScaleOffset in shards": lambda f: f.filtered_zarr(format_3_filters, 3, shards=SHAPE),
    "FixedScaleOffset, then Delta": lambda f: f.filtered_zarr(
        [numcodecs.FixedScaleOffset(**hundredths()), numcodecs.Delta("i2")]
    ),
    "a narrow Delta": lambda f: f.filtered_zarr([numcodecs.Delta("f4", "i1")]),
    "AsType": lambda f: f.filtered_zarr([numcodecs.AsType("u1", "f4")]),
}
# As of Zarr 3.1, reading or writing such an array may repeat the warning.
not_in_format_3 = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr")


@not_in_format_3
@entries
@cases(PACKED)
def test_a_packed_out_takes_all_of_the_result_or_none(entry, case, files):
    out = case(files)
    for x in (BRIGHT, np.where(BRIGHT == 100, np.inf, BRIGHT)):
        with pytest.raises(ValueError, match="cannot hold"):
            ENTRIES[entry](x, out)
        equal(read(out), OLD)
    assert ENTRIES[entry](IMAGE, out) is out
    np.testing.assert_allclose(read(out), box_sums(IMAGE), atol=1e-5)


@entries
@pytest.mark.parametrize(
    ("make", "value", "step"),
    [
        (lambda f: f.scaleoffset("f4", 2), np.nan, 0.01),
        (lambda f: f.netcdf(dtype="i2", scale_factor=0.01)["y"], np.nan, 0.01),
        (lambda f: f.filtered_zarr([numcodecs.AsType("f2", "f4")]), 1e5, 0.01),
        (lambda f: f.filtered_zarr([numcodecs.Quantize(1, "f4", "f2")]), 1e5, 0.1),
    ],
    ids=["scaleoffset", "netCDF", "float16", "Quantize"],
)
def test_packing_may_round_but_not_lose_a_value(entry, make, value, step, files):
    out, x = make(files), IMAGE / np.float32(7)
    with pytest.raises(ValueError, match="cannot hold"):
        ENTRIES[entry](np.where(BRIGHT == 100, np.float32(value), x), out)
    equal(read(out), OLD)
    ENTRIES[entry](x, out)
    np.testing.assert_allclose(read(out), box_sums(x), atol=step)


@pytest.mark.parametrize("function", ["conv", "ndimage"])
def test_integers_of_too_few_bits(function, files):
    def run(x):
        if function == "conv":
            return convws.conv(x.astype(int), BOX.astype(int), padding=1, out=out, **BUDGET)
        return ENTRIES[function](x, out)

    out = files.scaleoffset("i8", 6)
    with pytest.raises(ValueError, match="scaleoffset=6"):
        run(BRIGHT)
    equal(out, OLD)
    equal(run(IMAGE), box_sums(IMAGE))


@pytest.mark.parametrize("fill_value", [None, False])
def test_the_default_fill_value_of_bytes_counts_only_if_it_is_in_use(fill_value, files):
    out = files.netcdf(dtype="u1", fill_value=fill_value, scale_factor=0.5)["y"]
    out[:] = 127.5  # stored as 255, which only some releases of netCDF4 read as missing
    is_lost = np.ma.is_masked(out[:])
    out[:] = OLD
    with pytest.raises(ValueError, match="cannot hold") if is_lost else contextlib.nullcontext():
        convws.conv(np.full(SHAPE, 127.5, "f4"), BOX[..., :1, :1], out=out)
    equal(read(out), 7 if is_lost else 127.5)


def test_a_sum_of_900_is_not_wrapped_to_244(files):
    out = PACKED["netCDF"](files)
    with pytest.raises(ValueError, match=r"int16 with scale_factor 0.01 .* value 900"):
        convws.conv(np.full(SHAPE, 100, "f4"), BOX, padding=1, padding_mode="reflect", out=out)
    equal(read(out), OLD)


def test_a_packed_array_is_filtered_in_place_in_several_passes(files):
    out = files.netcdf(dtype="i2", scale_factor=0.01)["y"]
    out[:] = IMAGE
    ndimage.gaussian_filter(out, (0, 0, 20, 20), output=out, **BUDGET)
    expected = scipy.ndimage.gaussian_filter(IMAGE.astype(float), (0, 0, 20, 20))
    np.testing.assert_allclose(read(out), expected, atol=0.00501)


def two_results(x, *outs):
    return convws.Network(lambda x: (x + 1, LAYER(x)), SHAPE, **BUDGET)(x, out=outs)


@pytest.mark.parametrize("name", ["Zarr by URL", "Zarr in a wrapper", "HDF5 by hard link"])
def test_two_outs_of_a_network_are_not_one_array(name, files):
    first, second = ONE_ARRAY[name](files)
    if name == "Zarr by URL":
        first = zarr.open_array(f"file://{os.getcwd()}/data.zarr/x", mode="r+")
    with pytest.raises(ValueError, match=r"same out-of-core array as out\[0\]"):
        two_results(OLD, first, second)
    equal(second, IMAGE)


def test_two_outs_of_a_network_in_one_array(files):
    first, second = planes(0, 1)
    two_results(IMAGE, first, second)
    equal(first.array, [IMAGE + 1, box_sums(IMAGE)])


@pytest.mark.parametrize("make", [lambda f: OLD.copy(), lambda f: f.zarr()["y"]])
def test_no_out_is_written_if_another_cannot_hold_its_result(make, files):
    first, packed = make(files), PACKED["netCDF"](files)
    with pytest.raises(ValueError, match="cannot hold"):
        two_results(BRIGHT, first, packed)
    equal(first, OLD)
    two_results(IMAGE, first, packed)
    equal(first, IMAGE + 1)
    np.testing.assert_allclose(read(packed), box_sums(IMAGE))


@entries
@pytest.mark.parametrize(
    "name", ["Zarr's members", "netCDF's members", "a wrapper that also holds its file"]
)
def test_an_ordinary_out_needs_no_temporary_file(entry, name, files, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    x, out = WRITTEN[name](files)
    equal(read(ENTRIES[entry](x, out)), box_sums(IMAGE))


def test_a_staged_result_is_not_held_in_memory(files):
    x = np.tile(IMAGE, (8, 8))
    filters = [numcodecs.FixedScaleOffset(**hundredths())]
    out = zarr.create_array(
        "y", shape=x.shape, dtype="f4", chunks=(1, 1, 160, 192), filters=filters, zarr_format=2
    )

    def call():
        convws.conv(x, BOX, padding=1, out=out, workspace_mb=1)

    call()
    assert peak_bytes(call) <= 2 * 2**20 + PYTHON_OBJECT_BYTES < x.nbytes / 2
    equal(out, box_sums(x))
