"""Capturing and replaying a CUDA graph through the driver, real or stub."""

import gc

from convws._core.loading import load


def call(name, *arguments):
    status, *results = getattr(load("cuda.bindings.driver"), name)(*arguments)
    assert not status, f"{name} answered {status.name}"
    return results[0] if results else None


class CapturedGraph:
    """Captures the work of a `with` block in the strictest mode. Streams are handles."""

    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        modes = load("cuda.bindings.driver").CUstreamCaptureMode
        gc.disable()  # freeing an earlier test's arrays would break the capture
        call("cuStreamBeginCapture", self._stream, modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
        return self

    def __exit__(self, kind, error, traceback):
        try:
            graph = call("cuStreamEndCapture", self._stream)
        finally:
            gc.enable()
        if kind is None:
            self._executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)  # as PyTorch does, so that only the executable is left

    def replay(self):
        call("cuGraphLaunch", self._executable, self._stream)

    def destroy(self):
        call("cuGraphExecDestroy", self._executable)
