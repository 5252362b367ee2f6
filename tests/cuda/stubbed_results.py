"""The streams of results and their views, over `stub_driver`. `test_host_side.py` runs this."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import convws
from cuda_graphs import CapturedGraph
from stub_calls import (
    A,
    B,
    C,
    Y,
    conv,
    cuda,
    driver,
    idle_pool,
    operands,
    work_of,
)


@pytest.fixture
def pool():
    return idle_pool()


VIEWS = {
    "itself": lambda y: y,
    "index": lambda y: y[0],
    "slice": lambda y: y[:, 1:],
    "reshape": lambda y: y.reshape(6, 8),
    "same shape": lambda y: y.reshape(y.shape),
    "ravel": lambda y: y.ravel(),
    "squeeze": lambda y: y[:1].squeeze(),
    "view": lambda y: y.view("int32"),
    "split": lambda y: next(y.ravel().split(8)),
    "transpose": lambda y: y.transpose((0, 1, 2)),
    "bind": lambda y: y.bind(),
    "copy": copy.copy,
    "chain": lambda y: y.view("int32").reshape(1, -1).squeeze().reshape(6, 8)[1],
}


def result_and_kernel(stream=A, gpu=0):
    x, w, _ = operands(stream, gpu=gpu).values()
    return convws.conv(x, w), driver.work[-1]


@pytest.mark.parametrize("stream", [None, A])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_result_keeps_its_stream_and_its_gpu(stream, view):
    y, kernel = result_and_kernel(stream, gpu=1)
    contexts, y = list(driver.contexts), VIEWS[view](y)
    assert y.__cuda_array_interface__["stream"] == (stream or 1)
    first = (0,) * y.ndim
    for fetch in (np.asarray, lambda y: y.copy_to_host(), lambda y: y[first]):
        (download,) = work_of(fetch, y)
        assert download.follows(kernel)
        assert driver.finished >= download.clock
        assert download.gpu == 1
    assert driver.contexts == contexts


@pytest.mark.parametrize(
    "use",
    [
        lambda y, stream: y.copy_to_host(stream=stream),
        lambda y, stream: y.copy_to_device(np.ones(Y, "float32"), stream),
        lambda y, stream: y.bind(stream).copy_to_host(),
        lambda y, stream: y.ravel(stream=stream).copy_to_host(),
        lambda y, stream: y.squeeze(stream=stream).copy_to_host(),
        lambda y, stream: y.getitem(0, stream).copy_to_host(),
        lambda y, stream: next(y.ravel().split(8, stream)).copy_to_host(),
    ],
)
def test_a_result_is_ready_on_any_stream_that_its_methods_are_given(use):
    y, kernel = result_and_kernel()
    (transfer,) = work_of(use, y, cuda.external_stream(B))
    assert transfer.stream == B
    assert transfer.follows(kernel)


def test_a_call_on_a_reshaped_result_follows_the_call_that_made_it(pool):
    y, kernel = result_and_kernel()
    work = conv(x=y.reshape(3, 2, 8), w=operands()["w"], stream=B, pool=pool)
    assert work[0].follows(kernel)


def test_a_view_of_a_leased_array_keeps_its_stream(pool):
    with pool.lease() as space:
        assert space.array(6, "float32").reshape(2, 3).__cuda_array_interface__["stream"] == 1


@pytest.fixture
def torch(monkeypatch):
    """Its current stream is C on GPU 0, and C + 1 on GPU 1."""
    streams = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda device: SimpleNamespace(cuda_stream=C + device),
    )
    torch = SimpleNamespace(Tensor=type("Tensor", (), {}), cuda=streams)
    torch.as_tensor = lambda array: array.__cuda_array_interface__["data"]  # and not its "stream"
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("view", VIEWS)
def test_torchs_current_stream_follows_a_result_that_it_takes(pool, torch, view, gpu):
    y, kernel = result_and_kernel(gpu=gpu)
    driver.host_waits.clear()
    torch.as_tensor(VIEWS[view](y))
    assert driver.queue(C + gpu).follows(kernel)
    assert not driver.host_waits


def test_torchs_first_use_of_the_gpu_follows_a_result(torch):
    torch.cuda = SimpleNamespace(is_initialized=lambda: False)
    y, kernel = result_and_kernel()
    torch.as_tensor(y)
    assert driver.queue(1).follows(kernel)


def test_torchs_stream_is_not_held_up_by_a_result_that_it_does_not_take(torch):
    y, kernel = result_and_kernel()
    convws.conv(y.reshape(3, 2, 8), operands()["w"]).copy_to_host()
    assert not driver.queue(C).follows(kernel)


def test_torch_can_take_an_earlier_result_during_a_capture(torch):
    y, kernel = result_and_kernel()
    with CapturedGraph(C) as graph:
        assert torch.as_tensor(y)[0] in kernel.arguments
    graph.destroy()
