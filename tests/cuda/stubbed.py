"""Streams, launches and device memory, over `stub_driver`. `test_host_side.py` runs this."""

import bisect
import gc
import itertools
import pickle
import sys
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import convws
from convws._api import dispatch
from convws._args.call import Context
from convws._cuda import compiler, devices, inventory, launches, runtime, select
from convws._cuda.arrays import read_array
from convws._cuda.schedule import Span
from stub_calls import (
    MIB,
    A,
    B,
    C,
    Foreign,
    W,
    X,
    Y,
    conv,
    cuda,
    driver,
    idle_pool,
    names,
    operands,
    work_of,
)
from stub_driver import GPU_BYTES


@pytest.fixture
def pool():
    return idle_pool()


@pytest.mark.parametrize(
    ("stream", "named", "expected"),
    [
        (None, (None, None, None), 1),
        (None, (0, None, None), 1),
        (None, (A, B, C), A),
        (None, (None, None, C), C),
        (0, (A, A, A), 1),
        (2, (A, A, A), 2),
        (SimpleNamespace(ptr=B), (A, A, A), B),
        (SimpleNamespace(cuda_stream=B), (A, A, A), B),
        (SimpleNamespace(__cuda_stream__=lambda: (0, B)), (A, A, A), B),
    ],
)
def test_a_call_is_ordered_with_every_stream_that_its_arrays_name(pool, stream, named, expected):
    others = {handle or 1 for handle in named if handle is not None}
    before = [driver.queue(handle) for handle in others]
    work = conv(**operands(*named), stream=stream, pool=pool)
    assert {(each.kind, each.stream) for each in work} == {("kernel", expected)}
    assert all(work[0].follows(each) for each in before)
    assert all(driver.queue(handle).follows(work[-1]) for handle in others)
    assert not driver.host_waits


def test_a_result_names_the_calls_stream_and_keeps_it_alive(pool):
    stream = cuda.stream()
    handle, alive = int(stream.handle), weakref.ref(stream)
    x, w = cuda.device_array(X, "float32", stream=stream), cuda.device_array(W, "float32")
    y = convws.conv(x, w, pool=pool)
    assert (y.shape, y.__cuda_array_interface__["stream"]) == (Y, handle)
    assert driver.work[-1].stream == handle
    assert y.__cuda_array_interface__["data"][0] in driver.work[-1].arguments
    del x, stream
    assert alive() is not None


def test_a_result_keeps_cupys_current_stream_alive(pool, monkeypatch):
    current = [cuda.external_stream(A)]
    alive, streams = weakref.ref(current[0]), SimpleNamespace(get_current_stream=lambda: current[0])
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Foreign, cuda=streams))
    x, w, _ = operands(A, A).values()
    y = convws.conv(x, w, pool=pool)
    current.clear()  # as at the end of `with cupy.cuda.Stream():`
    assert y.__cuda_array_interface__["stream"] == A
    assert alive() is not None


def test_tensors_run_on_torchs_current_stream(pool, monkeypatch):
    class Tensor:
        is_cuda, device, negated = True, "cuda:0", False

        def __init__(self, array, requires_grad=True):
            self.array, self.requires_grad = array, requires_grad

        def is_neg(self):
            return self.negated

        def detach(self):
            return Tensor(self.array, False)

        @property
        def __cuda_array_interface__(self):
            if self.requires_grad:
                raise RuntimeError("Can't get __cuda_array_interface__")
            return self.array.__cuda_array_interface__

    streams = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=C))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=streams))
    x, w, out = map(Tensor, operands().values())
    assert {each.stream for each in conv(x=x, w=w, out=out.detach(), pool=pool)} == {C}
    with pytest.raises(ValueError, match="out must be writable"):
        convws.conv(x, w, out=out, pool=pool)
    x.negated = True
    with pytest.raises(TypeError, match="x is a lazy view"):
        convws.conv(x, w, pool=pool)


def test_negative_strides_reach_the_kernel_as_the_lowest_address(pool):
    x = Foreign(X, MIB + 32, A, strides=(72, 36, -4))
    assert conv(**{**operands(), "x": x}, pool=pool)[-1].arguments[1] == MIB


def test_a_broadcast_numba_array_is_read_within_its_memory():
    x = cuda.device_array(X, "float32", strides=(0, 36, 4))
    assert len(read_array("x", x).memory) == x.alloc_size


def test_a_leased_array_keeps_the_fields_of_its_dtype(pool):
    dtype = np.dtype([("value", "float32"), ("index", "int32")])
    with pool.lease() as space:
        assert space.array(3, dtype).dtype == dtype


def test_a_workspace_is_reused_on_another_stream_only_after_its_work(pool):
    first = conv(**operands(A, A, A), pool=pool)
    events = len(driver.events)
    second = conv(**operands(B, B, B), pool=pool)
    assert (pool.stats().allocations, pool.stats().reuses) == (2, 1)  # one is the fixture's
    assert second[0].follows(first[-1])
    assert len(driver.events) == events
    assert not driver.host_waits
    apart = conv(**operands(C + 1, C + 1, C + 1), pool=convws.WorkspacePool(device="cuda"))
    assert not apart[-1].follows(second[0])


def test_reuse_follows_every_lease_that_shared_the_block(pool):
    pool.reserve(SimpleNamespace(workspace_bytes=MIB))
    with pool.lease() as space:
        assert space.array(4, "float32").__cuda_array_interface__["stream"] == 1
        inner = conv(**operands(A, A, A), pool=pool)
        own = driver.queue(1)
    last = conv(**operands(B, B, B), pool=pool)
    assert last[0].follows(inner[-1])
    assert last[0].follows(own)


def test_reuse_follows_an_interrupted_call_and_an_abandoned_lease(pool):
    pool.reserve(SimpleNamespace(workspace_bytes=MIB))
    with pytest.raises(ZeroDivisionError):
        convws.conv(**operands(A, A, A), pool=pool, progress=lambda *_: 1 / 0)
    interrupted = driver.work[-1]
    assert conv(**operands(B, B, B), pool=pool)[0].follows(interrupted)
    pool.lease().__enter__().array(4, "float32")
    abandoned = driver.queue(1)
    assert conv(**operands(B, B, B), pool=pool)[0].follows(abandoned)


def test_nothing_writes_after_an_interrupted_call(pool):
    with pytest.raises(ZeroDivisionError):
        convws.conv(**operands(A, A, A), pool=pool, progress=lambda *_: 1 / 0)
    assert driver.finished >= driver.work[-1].clock


def test_an_array_that_names_no_stream_lives_until_its_kernels_finish(pool):
    arrays = operands(None, A, A)
    alive = weakref.ref(arrays["x"])
    conv(**arrays, pool=pool)
    del arrays
    conv(**operands(A, A, A), pool=pool)
    gc.collect()
    assert alive() is not None
    driver.finish()
    conv(**operands(A, A, A), pool=pool)
    gc.collect()
    assert alive() is None


def test_trim_waits_for_the_blocks_work_and_frees_it(pool):
    before = set(driver.allocations)
    work = conv(**operands(A, A, A), pool=pool)
    assert set(driver.allocations) > before
    pool.trim()
    assert set(driver.allocations) == before
    assert driver.finished >= work[-1].clock


def test_growth_frees_first_and_running_out_is_a_workspace_error(pool):
    driver.capacity = sum(driver.allocations.values()) + 3 * MIB
    for nbytes in (2 * MIB, 5 * MIB // 2):
        pool.reserve(SimpleNamespace(workspace_bytes=nbytes))
    with pytest.raises(convws.WorkspaceError, match="idle memory freed"):
        pool.reserve(SimpleNamespace(workspace_bytes=4 * MIB))
    conv(**operands(), pool=pool)


def test_a_result_that_does_not_fit_takes_the_pools_idle_memory(pool):
    pool.reserve(SimpleNamespace(workspace_bytes=4 * MIB))
    driver.capacity = sum(driver.allocations.values())
    arrays = {"x": Foreign((2, 2, 10**5), 8 * MIB, A), "w": operands()["w"]}
    assert convws.conv(**arrays, pool=pool, workspace_mb=0.5).shape == (2, 3, 10**5 - 1)
    assert pool.stats().held_bytes < MIB
    with pytest.raises(MemoryError, match="no room"):
        convws.conv(Foreign((2, 2, 10**6), 8 * MIB, A), arrays["w"], pool=pool)


def test_a_callers_buffer_is_aligned_and_its_pending_work_is_awaited():
    pending = driver.queue(C)
    pool = convws.WorkspacePool.over(Foreign((MIB,), 64 * MIB + 8, C, "|u1"))
    assert pool.stats().held_bytes == MIB - 256
    assert conv(**operands(A, A, A), pool=pool)[0].follows(pending)
    with pool.lease() as space:
        assert space.array(1, "u1").__cuda_array_interface__["data"][0] == 64 * MIB + 256


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (bytearray(MIB), TypeError, "must be a device array"),
        (Foreign((8,), MIB, None), ValueError, "must have at least"),
        (Foreign((MIB,), MIB, None, strides=(8,)), ValueError, "must be contiguous"),
        (Foreign((MIB,), GPU_BYTES + MIB, None), ValueError, "must be on cuda:0"),
    ],
)
def test_bad_allocators(buffer, error, message):
    pool = convws.WorkspacePool(allocator=lambda nbytes: buffer, device="cuda")
    with pytest.raises(error, match=message), pool.lease() as space:
        space.array(1000, "u1")


def test_each_gpu_has_its_own_default_pool_and_the_callers_device_is_restored(pool):
    contexts = list(driver.contexts)
    assert {each.gpu for each in conv(**operands(gpu=1))} == {1}
    assert driver.contexts == contexts
    assert convws.default_pool("cuda:1").stats().held_bytes > 0
    assert convws.default_pool("cuda") is convws.default_pool("cuda:0")
    with pytest.raises(ValueError, match="x is cuda:1, w is cuda:0"):
        convws.conv(operands(gpu=1)["x"], operands()["w"])
    with pytest.raises(ValueError, match="pool is cuda:0, x is cuda:1"):
        convws.conv(**operands(gpu=1), pool=pool)
    with pytest.raises(ValueError, match="one of the 2 visible GPUs"):
        convws.conv(np.ones(X), np.ones(W), device="cuda:2")


def test_an_arrays_gpu_is_found_under_bindings_that_report_device_0(monkeypatch):
    """As cuda-bindings 12.9.6 and 13.2.0 do."""
    bindings = devices.get_gpu(0)._driver
    success = bindings.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(bindings, "cuPointerGetAttribute", lambda *_: (success, 0))
    monkeypatch.setattr(bindings, "cuPointerGetAttributes", lambda *_: (success, [0]))
    x, w, out = operands(gpu=1).values()
    assert {each.gpu for each in conv(x=x, w=w, out=out)} == {1}
    assert {each.gpu for each in work_of(convws.Conv, w)} == {1}
    assert "cuda:1" in repr(convws.WorkspacePool.over(x))
    with pytest.raises(ValueError, match="x is cuda:1, w is cuda:0"):
        convws.conv(x, operands()["w"])


def test_an_address_that_the_driver_does_not_know_is_an_error():
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        convws.conv(**operands(gpu=2))


def test_a_plan_takes_the_limit_of_its_gpus_default_pool():
    previous = convws.default_pool("cuda:1")
    convws.set_default_pool(convws.WorkspacePool(0, device="cuda:1"))
    try:
        assert convws.plan_conv(**operands()).workspace_bytes > 0
        with pytest.raises(convws.WorkspaceError):
            convws.plan_conv(**operands(gpu=1))
    finally:
        convws.set_default_pool(previous)


def test_an_empty_call_launches_nothing(pool):
    count = len(driver.work)
    assert convws.conv(Foreign((0, 2, 9), 0, A), operands()["w"], pool=pool).shape == (0, 3, 8)
    assert len(driver.work) == count


def test_gradients_stay_on_the_stream(pool):
    x, w, gradient = operands(A, A, A).values()
    work = work_of(convws.conv_backward, gradient, x, w, pool=pool)
    assert {(each.kind, each.stream) for each in work} == {("kernel", A)}
    assert not driver.host_waits


@pytest.mark.parametrize("step", [1, 2], ids=["as-it-lies", "staged"])
def test_streaming_stays_inside_its_workspace_and_finishes(pool, step):
    x = np.ones((3, 2, 900 * step), "float32")[..., ::step]
    x.flags.writeable = False
    w, bias = np.ones((1, 2, 2), "float32"), np.ones(1, "float32")
    before = set(driver.allocations)
    work = conv(x=x, w=w, bias=bias, device="cuda", stream=A, pool=pool, workspace_mb=0.04)
    (start,) = set(driver.allocations) - before
    copies = [each.arguments[:2] for each in work if each.kind != "kernel"]
    assert all(start <= at <= start + pool.stats().peak_bytes - size for at, size in copies)
    assert sum(size for _, size in copies) == x.nbytes + w.nbytes + 4 + 3 * 899 * 4
    assert {each.stream for each in work if each.kind == "kernel"} == {A}
    assert all(each.name == "pinned" for each in work if each.kind != "kernel")
    assert all(driver.finished >= each.clock for each in work)
    assert not driver.pinned


@pytest.mark.parametrize("workspace_mb", [0, 0.1])
def test_streaming_overlaps_only_work_on_different_memory(pool, workspace_mb):
    x, w = np.ones((9, 2, 900), "float32"), np.ones((1, 2, 2), "float32")
    before = driver.queue(A)
    work = conv(x=x, w=w, device="cuda", stream=A, pool=pool, workspace_mb=workspace_mb)
    assert all(each.follows(before) for each in work)
    kernels = [each for each in work if each.name == "direct"]
    starts = sorted({address for each in kernels for address in each.arguments})
    overlaps = 0
    for each, kernel in itertools.product(work, kernels):
        if each.kind != "kernel" and not (each.follows(kernel) or kernel.follows(each)):
            assert starts[bisect.bisect(starts, each.arguments[0]) - 1] not in kernel.arguments
            overlaps += 1
    assert overlaps >= len(kernels) if workspace_mb else overlaps == 0


def test_the_budget_covers_the_card_and_the_host_together(pool):
    x, w = np.ones((4, 2, 10**5), "uint8"), np.ones((1, 2, 2), "float32")
    out = np.empty((4, 1, 10**5 - 1), "float32")
    keywords = {"out": out, "device": "cuda", "pool": pool, "workspace_mb": 2}
    convws.conv(x, w, **keywords)  # compiling is outside the budget
    tracemalloc.start()
    convws.conv(x, w, **keywords)
    _, host_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    planned, small_objects = convws.plan_conv(x, w, **keywords).workspace_bytes, MIB // 4
    assert host_bytes > small_objects  # the stub's pinned memory is Python's
    assert pool.stats().peak_bytes + host_bytes - small_objects <= planned <= 2 * MIB


def test_a_layers_snapshot_is_complete_and_returns_to_its_gpu(pool):
    x, w, out = operands(A, B, A, gpu=1).values()
    written = driver.queue(B)
    layer = convws.Conv(w)
    assert driver.work[-1].follows(written)
    assert driver.finished >= driver.work[-1].clock
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        last = work_of(each, x, out=out)[-1]
        assert (last.gpu, last.stream) == (1, A)
        assert w.address not in last.arguments


def test_a_repeat_finds_its_tables_unless_the_block_was_used_between(pool):
    arrays = operands(A, A, A)
    pool.reserve(SimpleNamespace(workspace_bytes=MIB))
    assert names(conv(**arrays, pool=pool)) == ["tables", "direct"]
    assert names(conv(**operands(B, B, B), pool=pool)) == ["direct"]
    with pool.lease() as space:
        space.array(4, "float32")
    assert names(conv(**arrays, pool=pool)) == ["tables", "direct"]
    conv(**arrays, pool=pool, algorithm="im2col")
    assert names(conv(**arrays, pool=pool)) == ["tables", "direct"]


def test_tables_are_not_trusted_after_an_interrupt_or_in_a_callers_buffer(pool):
    with pytest.raises(ZeroDivisionError):
        convws.conv(**operands(A, A, A), pool=pool, progress=lambda *_: 1 / 0)
    borrowed = convws.WorkspacePool.over(Foreign((MIB,), 64 * MIB, A, "|u1"))
    for each in (pool, borrowed, borrowed):
        assert names(conv(**operands(A, A, A), pool=each)) == ["tables", "direct"]


@pytest.mark.parametrize("workspace_mb", [0, 0.01])
def test_tables_that_do_not_fit_together_are_always_written(pool, workspace_mb):
    arrays = {"x": Foreign((1, 2, 20001), MIB, A), "w": operands(A, A)["w"]}
    first, second = (conv(**arrays, pool=pool, workspace_mb=workspace_mb) for _ in range(2))
    assert names(first) == names(second) == ["tables", "direct"] * (len(first) // 2)


@pytest.mark.parametrize("taps", [3, 4])
def test_a_warm_deconvolution_is_one_launch(pool, taps):
    x, w = Foreign((2, 8, 9, 9), MIB, A), Foreign((8, 8, taps, taps), 2 * MIB, A)
    convws.deconv(x, w, stride=2, pool=pool)
    assert names(work_of(convws.deconv, x, w, stride=2, pool=pool)) == ["product"]


def test_warm_gradients_write_no_tables(pool):
    x, w, gradient = operands(A, A, A).values()
    convws.conv_backward(gradient, x, w, pool=pool)
    assert "tables" not in names(work_of(convws.conv_backward, gradient, x, w, pool=pool))


def test_work_that_an_array_does_not_name_is_awaited(pool):
    arrays, waits = operands(), []
    arrays["x"].block_until_ready = lambda: waits.append(len(driver.work))  # as in JAX
    arrays["w"].__dlpack__ = lambda stream: waits.extend([len(driver.work), stream])
    before = len(driver.work)
    conv(**arrays, stream=B, pool=pool)
    assert waits == [before, before, B]


def test_a_callers_allocator_provides_the_gradients(pool):
    x, w, gradient = operands(A, A, A).values()
    settings = convws.Conv(np.ones(W, "float32"))._settings
    context = Context(pool, new_result=lambda shape: Foreign(shape, 16 * MIB, A))
    pool.reserve(SimpleNamespace(workspace_bytes=MIB))
    before = set(driver.allocations)
    results = dispatch.differentiate(settings, gradient, x, w, frozenset("x"), context)
    assert results["dx"].address in driver.work[-1].arguments
    assert set(driver.allocations) == before


def test_a_stored_kernel_is_not_compiled_again_unless_it_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVWS_CACHE_DIR", str(tmp_path))
    (launch,) = launches.zeros(np.dtype("float32"), Span("dw", np.dtype("float32"), 1))
    variant = compiler.Variant.of(launch)
    with devices.get_gpu(0):
        binary = compiler.binary_of(variant, (9, 0))
    monkeypatch.setattr(compiler, "ptx_of", lambda *_: 1 / 0)
    assert compiler.binary_of(variant, (9, 0)) == binary
    with pytest.raises(ZeroDivisionError):
        compiler.binary_of(variant, (8, 0))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ZeroDivisionError):
        compiler.binary_of(variant, (9, 0))


def test_precompile_loads_every_kernel_of_the_inventory_on_each_gpu(monkeypatch):
    loaded = []
    monkeypatch.setattr("convws._cpu.inventory.compile_all", lambda: None)
    monkeypatch.setattr(runtime.Gpu, "kernel", lambda gpu, each: loaded.append((gpu.ordinal, each)))
    convws.precompile()
    variants = set().union(*map(inventory.list_variants, select.DTYPES))
    assert set(loaded) == set(itertools.product((0, 1), variants))
