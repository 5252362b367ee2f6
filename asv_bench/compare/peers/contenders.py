"""How each library runs a workload. Peers are imported late, since asv imports every module."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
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


def _channels_last(workload, operands, options):
    x = np.ascontiguousarray(np.moveaxis(operands[0], 1, -1))
    layer = workload.layer(operands[1], channels_last=True, **budget(options))
    order = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return lambda: layer(x).transpose(order)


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


def _onnx_model(workload, x, w):
    import onnx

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
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


def _onnx_runtime(workload, operands, options):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    runtime = onnxruntime.InferenceSession(_onnx_model(workload, *operands), settings)
    return lambda: runtime.run(["y"], {"x": operands[0]})[0]


def _openvino(workload, operands, options):
    import openvino

    core = openvino.Core()
    model = core.read_model(_onnx_model(workload, *operands))
    # Left alone, it takes bfloat16 where the CPU has it.
    settings = {"INFERENCE_NUM_THREADS": options.threads, "INFERENCE_PRECISION_HINT": "f32"}
    infer = core.compile_model(model, "CPU", settings).create_infer_request().infer
    return lambda: infer(operands[:1], share_inputs=True, share_outputs=True)[0]


def _ncnn(workload, operands, options):
    """It has no batch axis, so its results are a list of samples."""
    import ncnn

    (x, w), network = operands, ncnn.Net()
    network.opt.num_threads = options.threads
    network.opt.use_bf16_storage = network.opt.use_fp16_storage = False
    network.opt.use_fp16_packed = network.opt.use_fp16_arithmetic = False
    # Its parameters are numbered, and a height's number is 10 more than its width's.
    sides = [w.shape[2:], *map(workload.per_axis, ("dilation", "stride", "padding"))]
    numbered = [f"{n}={width} {n + 10}={height}" for n, (height, width) in enumerate(sides, 1)]
    layers = ["Input input 0 1 x", f"Convolution conv 1 1 x y 0={len(w)} 6={w.size} "]
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        text.write_text("\n".join(["7767517", "2 2", *layers]) + " ".join(numbered) + "\n")
        weights.write_bytes(b"\0\0\0\0" + w.tobytes())  # the tag of float32
        network.load_param(str(text))
        network.load_model(str(weights))

    def call():
        samples = []
        for sample in x:
            extractor = network.create_extractor()
            extractor.input("x", ncnn.Mat(sample))
            samples.append(extractor.extract("y")[1])
        return samples

    return call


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


def _is_float32_layer(workload):
    return not workload.backward and workload.dtype == "float32" and workload.group != "filter"


def _is_dense_2d(workload):
    is_dense = workload.operation == "conv" and "groups" not in workload.geometry
    return _is_float32_layer(workload) and is_dense and len(workload.x_shape) == 4


OURS = {
    "convws call": Contender(_function),
    "convws layer": Contender(_layer, lambda workload: not workload.backward),
    "convws channels-last": Contender(
        _channels_last, lambda workload: not workload.backward and workload.x_shape[1] > 1
    ),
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
    "OpenVINO": Contender(_openvino, _is_float32_layer, ("onnx", "openvino")),
    "ncnn": Contender(_ncnn, _is_dense_2d, ("ncnn",)),
    "SciPy FFT": Contender(_scipy, lambda workload: workload.group == "filter", ("scipy",)),
    "OpenCV": Contender(
        _opencv,
        lambda workload: workload.group == "filter" and len(workload.x_shape) == 4,
        ("cv2",),
    ),
}
CONTENDERS = OURS | PEERS
