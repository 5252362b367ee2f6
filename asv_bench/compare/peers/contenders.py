"""How each library runs a workload. Peers are imported late, since asv imports every module."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ..reference import pad


class Contender(NamedTuple):
    build: Callable  # (workload, operands, options) -> a call without arguments
    applies: Callable = lambda workload: True
    modules: tuple = ()

    def missing_modules(self):
        return [module for module in self.modules if not find_spec(module)]


def budget(options):
    return {} if options.workspace_mb is None else {"workspace_mb": options.workspace_mb}


def _function(workload, operands, options):
    return partial(workload.function, *operands, **workload.geometry, **budget(options))


def _layer(workload, operands, options):
    x, w = operands
    return partial(workload.layer(w, **budget(options)), x)


def _torch(workload, operands, options, channels_last=False):
    import torch

    torch.set_num_threads(options.threads)
    tensors = list(map(torch.from_numpy, operands))
    if channels_last:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(workload.x_shape)]
        tensors = [tensor.to(memory_format=layout) for tensor in tensors]
    geometry = (
        *map(workload.per_axis, ("stride", "padding", "dilation")),
        workload.operation == "deconv",
        workload.per_axis("output_padding"),
        workload.geometry.get("groups", 1),
    )
    if not workload.backward:
        return partial(torch.convolution, *tensors, None, *geometry)
    bias_shape, needs = workload.output_shape[1:2], (True, True, True)
    return partial(torch.ops.aten.convolution_backward, *tensors, bias_shape, *geometry, needs)


def _onnx_runtime(workload, operands, options):
    import onnx
    import onnxruntime

    x, w = operands
    attributes = {
        "strides": workload.per_axis("stride"),
        "dilations": workload.per_axis("dilation"),
        "pads": 2 * workload.per_axis("padding"),
        "group": workload.geometry.get("groups", 1),
    }
    operator = "Conv"
    if workload.operation == "deconv":
        operator = "ConvTranspose"
        attributes["output_padding"] = workload.per_axis("output_padding")
    describe = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    graph = onnx.helper.make_graph(
        nodes=[onnx.helper.make_node(operator, ["x", "w"], ["y"], **attributes)],
        name=operator,
        inputs=[describe("x", shape=x.shape)],
        outputs=[describe("y", shape=workload.output_shape)],
        initializer=[onnx.numpy_helper.from_array(w, "w")],  # constant, so that it is packed once
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: runtime.run(["y"], {"x": x})[0]


def _scipy(workload, operands, options):
    import scipy.fft
    import scipy.signal

    x, w = operands
    axes = tuple(range(2, x.ndim))
    flipped = np.flip(w.swapaxes(0, 1), axes)
    # Overlap-add suits long signals, and one transform suits images.
    convolve = scipy.signal.oaconvolve if len(axes) == 1 else scipy.signal.fftconvolve

    def call():
        with scipy.fft.set_workers(options.threads):
            return convolve(pad(workload, x), flipped, mode="valid", axes=axes)

    return call


def _opencv(workload, operands, options):
    """For one image with "same" padding, which is all that filter2D computes."""
    import cv2

    cv2.setNumThreads(options.threads)
    (x, w), shape = operands, workload.output_shape

    def call():
        y = np.empty(shape, x.dtype)
        for kernel, plane in zip(w[:, 0], y[0]):
            cv2.filter2D(x[0, 0], -1, kernel, dst=plane, borderType=cv2.BORDER_CONSTANT)
        return y

    return call


def _has_channels_to_move(workload):
    return not workload.backward and len(workload.x_shape) > 3 and workload.group != "filter"


OURS = {
    "convws call": Contender(_function),
    "convws layer": Contender(_layer, lambda workload: not workload.backward),
}
PEERS = {
    "torch": Contender(_torch, modules=("torch",)),
    "torch channels-last": Contender(
        partial(_torch, channels_last=True), _has_channels_to_move, ("torch",)
    ),
    "ONNX Runtime": Contender(
        _onnx_runtime,
        lambda workload: not workload.backward and workload.dtype == "float32",
        ("onnx", "onnxruntime"),
    ),
    "SciPy FFT": Contender(_scipy, lambda workload: workload.group == "filter", ("scipy",)),
    "OpenCV": Contender(
        _opencv,
        lambda workload: workload.group == "filter" and len(workload.x_shape) == 4,
        ("cv2",),
    ),
}
CONTENDERS = OURS | PEERS
