"""OutOfCore arrays and complex numbers, which run box by box."""

import math

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr

import convws
import reference
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from problems import MIB, ORDINARY, conv, deconv

equal = np.testing.assert_array_equal

# Each is cut within a sample by a budget of zero.
CUT = {
    **{
        mode: conv((2, 4, 61, 67), (6, 2, 3, 4), padding=3, groups=2, padding_mode=mode)
        for mode in ("zeros", "reflect", "replicate", "circular", "symmetric")
    },
    "mixed": conv((1, 4, 61, 67), (6, 4, 3, 4), padding=3, padding_mode=("circular", "zeros")),
    "strided": conv((1, 3, 9001), (2, 3, 5), stride=3, dilation=2, padding="causal"),
    "up": deconv((2, 4, 37, 41), (4, 3, 3, 4), stride=2, padding=1, output_padding=(1, 0)),
    "up-with-gaps": deconv((1, 3, 2003), (3, 2, 2), stride=5, output_padding=3),
}
cut_problems = pytest.mark.parametrize("problem", CUT.values(), ids=CUT)


class Counting:
    """A stored array that remembers how it was sliced."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.indices = []

    def __getitem__(self, index):
        part = self.array[index].copy()
        if part.size:  # an empty slice only asks for the dtype
            self.indices.append(index)
        return part

    def __setitem__(self, index, values):
        self.indices.append(index)
        self.array[index] = values

    @property
    def largest(self):
        return max(self.array[index].nbytes for index in self.indices)


@pytest.fixture(params=["h5py", "zarr"])
def store(request, tmp_path):
    """Stores an array, and returns a function that opens it in a mode."""
    files = []

    def opener(name):
        def open_array(mode="r+"):
            if request.param == "zarr":
                return zarr.open_array(tmp_path / name, mode=mode)
            files.append(h5py.File(tmp_path / name, mode))
            return files[-1]["data"]

        return open_array

    def save(name, array):
        chunks = tuple(min(size, 32) for size in array.shape)
        if request.param == "zarr":
            zarr.create_array(tmp_path / name, data=array, chunks=chunks)
        else:
            with h5py.File(tmp_path / name, "w") as file:
                file.create_dataset("data", data=array, chunks=chunks)
        return opener(name)

    yield save
    for file in files:
        file.close()


def complexes(*arrays):
    return [array + 1j * np.flip(array) for array in arrays]


@cut_problems
@pytest.mark.parametrize("workspace_mb", [0, 0.5, math.inf])
def test_stored_arrays_keep_the_bits(problem, workspace_mb):
    x, w, bias = problem.noise()
    expected = problem.run(x, w, bias, algorithm="implicit")
    source, out = Counting(x), Counting(np.full_like(expected, np.nan))
    settings = {"algorithm": "implicit", "workspace_mb": workspace_mb}
    assert problem.run(source, w, bias, out=out, **settings) is out
    equal(out.array, expected)
    assert workspace_mb or source.largest < x[0].nbytes


@cut_problems
@pytest.mark.parametrize("real", ["x", "w", "gradient", "none", "all"])
def test_gradients_in_boxes(problem, real):
    reals = dict(zip(("gradient", "x", "w"), (problem.gradient(), *problem.integers())))
    gradient, x, w = (
        array if real in (name, "all") else complexes(array)[0] for name, array in reals.items()
    )
    results = problem.backward(Counting(gradient), Counting(x), w, workspace_mb=0)
    backward = getattr(reference, f"{problem.operation}_backward")
    for result, expected in zip(results, backward(gradient, x, w, **problem.geometry), strict=True):
        assert result.dtype == ("float32" if real == "all" else "complex64")
        np.testing.assert_allclose(result, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("batch", [slice(None), 0], ids=["batched", "unbatched"])
@pytest.mark.parametrize("name", ["reflect", "up"])
def test_files_with_channels_last(store, name, batch):
    problem = CUT[name]
    x, w, bias = problem.integers()
    x, gradient, y, x_gradient = (
        np.moveaxis(array, 1, -1)[batch]
        for array in (x, problem.gradient(), problem.expected, problem.expected_gradients[0])
    )
    settings = {"channels_last": True, "workspace_mb": 0.4, "algorithm": "implicit"}
    x, out = store("x", x)("r"), store("y", np.zeros(y.shape, "float32"))()
    equal(problem.layer(w, bias, **settings)(x, out=out)[...], y)
    results = problem.backward(store("gradient", gradient)("r"), x, w, **settings)
    in_memory = problem.backward(gradient, x[...], w, **settings)
    for result, expected in zip(results, (x_gradient, *in_memory[1:])):
        equal(result, expected)


def test_unsafe_out_is_refused(store):
    x, w = np.ones((1, 1, 40), "float32"), np.full((1, 1, 1), 2, "float32")
    open_x = store("x", x)
    with pytest.raises(ValueError, match="read-only"):
        convws.conv(x, w, out=store("y", x)("r"))
    with pytest.raises(ValueError, match="same out-of-core array"):
        convws.conv(open_x(), w, out=open_x())
    equal(open_x()[...], x)


def test_a_sparse_array_is_refused():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match="x must be dense"):
        convws.conv(sparse.csr_array(np.eye(4)), np.ones((1, 4, 1)))


def test_dask_arrays_as_weights_and_in_gradients(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    lazy = [da.from_array(array, chunks=5) for array in (problem.gradient(), x, w, bias)]
    equal(problem.run(x, *lazy[2:], algorithm="implicit"), problem.expected)
    results = problem.backward(*lazy[:3], algorithm="implicit")
    for result, expected in zip(results, problem.expected_gradients):
        equal(result, expected)
    with pytest.raises(TypeError, match="Dask"):
        problem.run(x, w, out=lazy[0])


def test_each_chunk_of_out_is_written_once():
    x, w = np.ones((6, 2, 300, 300), "float32"), np.ones((2, 2, 3, 3), "float32")
    out = Counting(np.zeros_like(x), (2, 1, 48, 70))
    convws.conv(Counting(x, (1, 2, 64, 64)), w, padding=1, out=out, workspace_mb=1)
    assert len(out.indices) > 3
    assert all(at.start % size == 0 for index in out.indices for at, size in zip(index, out.chunks))


def test_boxes_stay_modest_under_a_huge_budget():
    x = Counting(np.broadcast_to(np.float32(1), (1, 1, 3000, 3000)))
    convws.conv(x, np.ones((1, 1, 1, 1), "float32"), workspace_mb=math.inf)
    assert x.largest <= 8 * MIB


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_plan_runs_within_the_budget(dtype, backward):
    problem = conv((2, 4, 300, 310), (4, 4, 3, 3), padding=1, padding_mode="replicate")
    x, w, _ = problem.integers(dtype)
    x, y = Counting(x), np.zeros_like(x)

    def call(pool):
        if backward:
            return problem.backward(y, x, w, pool=pool, workspace_mb=1)
        return problem.run(x, w, out=y, pool=pool, workspace_mb=1)

    plan = convws.plan_conv(x, w, backward=backward, workspace_mb=1, **problem.geometry)
    assert not x.indices
    call(convws.WorkspacePool())
    pool = convws.WorkspacePool()
    assert peak_bytes(lambda: call(pool)) <= MIB + PYTHON_OBJECT_BYTES + backward * y.nbytes
    stats = pool.stats()
    assert (stats.peak_bytes, stats.allocations, stats.reuses) == (plan.workspace_bytes, 1, 0)


def test_progress_counts_boxes_and_may_stop_the_call():
    problem, reports, pool = CUT["zeros"], [], convws.WorkspacePool()
    x, w, _ = problem.integers()
    problem.run(Counting(x), w, workspace_mb=0, progress=lambda *report: reports.append(report))
    assert len(reports) > 2
    assert reports == [(done + 1, len(reports)) for done in range(len(reports))]

    def interrupt(done, total):
        raise KeyboardInterrupt

    source = Counting(x)
    with pytest.raises(KeyboardInterrupt):
        problem.run(source, w, workspace_mb=0, pool=pool, progress=interrupt)
    assert (len(source.indices), pool.stats().in_use_bytes) == (1, 0)


@cut_problems
def test_complex_in_boxes(problem):
    arrays = complexes(*problem.integers("float64"))
    y = problem.run(*(array.astype(">c16") for array in arrays), workspace_mb=0, algorithm="tune")
    np.testing.assert_allclose(y, problem.reference(*arrays), rtol=0, atol=1e-9)


def test_real_operands_with_a_complex_result(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers()
    y = problem.run(x, w, bias * 1j, dtype="complex128", algorithm="implicit")
    equal(y, problem.reference(x, w, bias * 1j).round(), strict=True)
    equal(problem.run(x, w, bias, out=y, algorithm="implicit"), problem.expected)
    with pytest.raises(TypeError, match="out must be complex"):
        problem.run(x * 1j, w, out=y.real)


def test_a_real_factor_does_not_turn_infinity_into_nan():
    value, two = np.full((1, 1, 1), complex(np.inf, 1)), np.full((1, 1, 1), 2.0)
    assert convws.conv(value, two).item() == convws.conv(two, value).item() == complex(np.inf, 2)


def test_complex_out_is_rounded_once(operation):
    problem = ORDINARY[operation]
    arrays = complexes(*problem.noise("float64"))
    out = problem.run(*arrays, out=np.empty(problem.expected.shape, "complex64"))
    equal(out, problem.reference(*arrays).astype("complex64"))


def test_complex_minimum_is_small():
    plan = convws.plan_conv((8, 512, 28, 28), (512, 512, 3, 3), padding=1, dtype="complex64")
    assert plan.minimum_bytes < MIB


def test_float16_weight_gradient_is_summed_in_float32():
    # Each box's share is far below the spacing of float16 at the first box's.
    x = np.full((1, 1, 200_000), 2.0**-14, "float16")
    x[..., 0] = 8192
    ones, w = np.ones_like(x), np.ones((1, 1, 1), "float16")
    assert convws.conv_backward(ones, Counting(x), w, workspace_mb=0).w.item() > 8192


def test_empty_batch():
    x, w = np.ones((0, 2, 5), "complex64"), np.ones((3, 2, 2), "complex64")
    y = convws.conv(x, w)
    assert y.shape == (0, 3, 4)
    equal(convws.conv_backward(y, x, w).w, np.zeros_like(w))


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="long double is double here")
def test_long_double_needs_a_dtype(operation):
    problem = ORDINARY[operation]
    x, w, bias = problem.integers("float64")
    x = x.astype(np.longdouble)
    equal(problem.run(x, w, bias, dtype="float64", algorithm="implicit"), problem.expected)
    with pytest.raises(TypeError, match="pass dtype='float64'"):
        problem.run(x, w)


@pytest.mark.parametrize("x", [np.ones((1, 1, 3), "complex64"), Counting(np.ones((1, 1, 3)))])
def test_cuda_refuses(x):
    with pytest.raises(TypeError, match="CPU"):
        convws.plan_conv(x, (1, 1, 1), device="cuda")


def test_boxes_are_not_all_halo_under_a_huge_kernel():
    plan = convws.plan_conv((1, 1, 2 * 10**6), (1, 1, 10**6), dtype="complex128")
    assert max(block.shape[-1] for block in plan.buffers if "out" in block.name) > 10**5
