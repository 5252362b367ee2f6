"""The memory of captured CUDA graphs, over `stub_driver`. `test_host_side.py` runs this."""

import gc
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import convws
from convws._cuda import devices
from cuda_graphs import CapturedGraph
from stub_calls import (
    MIB,
    A,
    B,
    Foreign,
    W,
    X,
    conv,
    cuda,
    driver,
    idle_pool,
    names,
    operands,
    work_of,
)


@pytest.fixture
def pool():
    return idle_pool()


def scratch_of(work):
    """The address of a call's tables, with which its workspace begins."""
    assert names(work) == ["tables", "direct"]
    return min(work[0].arguments)


def is_allocated(address):
    with devices.get_gpu(0):
        gc.collect()
        devices.get_gpu(0).free_dropped()
    return any(0 <= address - start < size for start, size in driver.allocations.items())


def capture(**keywords):
    """Return the graph of one call on stream A, which has run before, and the call's work."""
    conv(**operands(None, B, A), stream=A, **keywords)
    with CapturedGraph(A) as graph:
        work = conv(**operands(None, B, A), stream=A, **keywords)
    return graph, work


def test_a_graphs_workspace_outlives_trimming_growth_and_its_pool(pool):
    own = convws.WorkspacePool(device="cuda")
    graph, work = capture(pool=own)
    own.trim()
    own.reserve(SimpleNamespace(workspace_bytes=MIB))
    assert is_allocated(scratch_of(work))
    del own
    assert is_allocated(scratch_of(work))
    assert MIB + 256 not in driver.allocations.values()  # the graph keeps only its own block
    graph.destroy()
    pool.trim()
    assert not is_allocated(scratch_of(work))


@pytest.mark.parametrize("reserved", [0, MIB])
def test_a_graphs_workspace_is_lent_to_nobody_else_until_it_is_destroyed(pool, reserved):
    pool.reserve(SimpleNamespace(workspace_bytes=reserved))
    first, first_work = capture(pool=pool)
    with CapturedGraph(A) as second:  # with no call between, so the pool may have to grow now
        second_work = conv(**operands(A, A, A), pool=pool)
    eager = conv(**operands(B, B, B), pool=pool)
    with pool.lease() as space:
        leased = space.array(4, "float32").__cuda_array_interface__["data"][0]
    nbytes = convws.plan_conv(**operands()).workspace_bytes
    kept = scratch_of(first_work), scratch_of(second_work)
    for other in (scratch_of(eager), leased):
        assert np.diff(sorted([*kept, other])).min() >= nbytes
    assert pool.stats().in_use_bytes == 2 * nbytes
    first.destroy()
    second.destroy()
    pool.trim()
    assert pool.stats().held_bytes == 0
    assert not any(map(is_allocated, kept))


def test_tables_are_not_trusted_where_a_graph_has_been(pool):
    arrays = operands(A, A, A)
    pool.reserve(SimpleNamespace(workspace_bytes=MIB))
    before = conv(**arrays, pool=pool)
    with CapturedGraph(A) as graph:
        conv(**arrays, pool=pool, algorithm="im2col")
    graph.destroy()
    assert scratch_of(conv(**arrays, pool=pool)) == scratch_of(before)


def test_a_graph_cannot_overtake_earlier_work_in_its_workspace(pool):
    earlier = conv(**operands(B, B, B), pool=pool)
    with CapturedGraph(A) as graph:
        assert scratch_of(conv(**operands(A, A, A), pool=pool)) == scratch_of(earlier)
    assert driver.finished >= earlier[-1].clock
    graph.destroy()


@pytest.mark.parametrize("is_borrowed", [False, True])
def test_a_graphs_calls_take_turns_in_a_pool_that_holds_only_the_largest(is_borrowed):
    nbytes = convws.plan_conv(**operands(), algorithm="im2col").workspace_bytes
    assert nbytes > convws.plan_conv(**operands()).workspace_bytes
    pool = convws.WorkspacePool(nbytes / MIB, device="cuda")
    if is_borrowed:
        pool = convws.WorkspacePool.over(Foreign((nbytes,), 64 * MIB, None, "|u1"))
    conv(**operands(A, A, A), pool=pool, algorithm="im2col")
    with CapturedGraph(A) as graph:
        driver.capturing.add(B)  # a branch of the same graph
        calls = [
            conv(**operands(stream, stream, stream), pool=pool, algorithm=algorithm)
            for stream, algorithm in [(A, "implicit"), (B, "im2col"), (A, "implicit")]
        ]
    assert all(later[0].follows(earlier[-1]) for earlier, later in itertools.pairwise(calls))
    assert pool.stats().in_use_bytes == pool.stats().peak_bytes == nbytes
    graph.destroy()


def test_a_pool_that_a_graph_fills_refuses_and_does_not_wait():
    nbytes = convws.plan_conv(**operands()).workspace_bytes
    pool, errors = convws.WorkspacePool(nbytes / MIB, device="cuda"), []
    graph, work = capture(pool=pool)

    def call():
        with pytest.raises(convws.WorkspaceError) as caught:
            convws.conv(**operands(B, B, B), pool=pool)
        errors.append(str(caught.value))

    call()
    (thread := threading.Thread(target=call, daemon=True)).start()
    thread.join(60)
    assert ["captured CUDA graphs keep" in error for error in errors] == [True, True]
    graph.destroy()
    with CapturedGraph(A) as graph:
        assert scratch_of(conv(**operands(A, A, A), pool=pool)) == scratch_of(work)
    graph.destroy()


def test_a_graph_keeps_its_results_its_operands_and_a_layers_weights(pool):
    x, w = (cuda.device_array(shape, "float32") for shape in (X, W))
    layer = convws.Conv(w, stream=A, pool=pool)
    convws.conv_backward(layer(x), x, w, stream=A, pool=pool)
    with CapturedGraph(A) as graph:
        work = work_of(convws.conv_backward, layer(x), x, w, stream=A, pool=pool)
        work += work_of(layer, x)
    del x, w, layer
    pool.trim()
    addresses = {address for each in work for address in each.arguments} - {0}
    assert len(addresses) >= 9  # x, w, its copy, two results, three gradients and the workspace
    assert all(map(is_allocated, addresses))
    graph.destroy()
    driver.finish()
    pool.trim()
    assert not any(map(is_allocated, addresses))


def test_an_allocator_may_give_memory_of_the_capturing_stream():
    pool = convws.WorkspacePool(
        allocator=lambda n: Foreign((n,), 64 * MIB, A, "|u1"), device="cuda"
    )
    conv(**operands(A, A, A))
    with CapturedGraph(A) as graph:
        assert scratch_of(conv(**operands(A, A, A), pool=pool)) == 64 * MIB
    graph.destroy()
    assert scratch_of(conv(**operands(B, B, B), pool=pool)) == 64 * MIB


def test_what_waits_for_the_gpu_is_refused_during_a_capture(pool):
    count = len(driver.work)
    with CapturedGraph(A) as graph:
        with pytest.raises(ValueError, match=r"host arrays .* cannot be captured"):
            convws.conv(np.ones(X), np.ones(W), device="cuda", stream=A, pool=pool)
        with pytest.raises(ValueError, match=r"weights .* cannot be captured"):
            convws.Conv(operands(A, A)["w"])
    graph.destroy()
    assert len(driver.work) == count
