"""A model of `benchmarks.models` in each runtime. All but torch read one ONNX file."""

import ctypes
import importlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import convws

from .memory import status_bytes


def write_onnx(build, shape, path):
    import onnx
    from onnx import helper, numpy_helper

    nodes, constants, rank, numbers = [], [], len(shape) - 2, itertools.count()

    class Value(str):
        def __add__(self, other):
            return node("Add", self, other)

        def __mul__(self, other):
            return node("Mul", self, other)

    def named(value):
        if not isinstance(value, str):
            constants.append(numpy_helper.from_array(np.asarray(value, "f"), f"c{next(numbers)}"))
        return str(value) if isinstance(value, str) else constants[-1].name

    def node(kind, *inputs, **attributes):
        names = list(map(named, inputs))
        nodes.append(helper.make_node(kind, names, [f"t{next(numbers)}"], **attributes))
        return Value(nodes[-1].output[0])

    def window(stride, padding):
        return {"strides": [stride] * rank, "pads": [padding] * 2 * rank}

    def layer(kind):
        return lambda w, bias, stride, padding, dilation=1, groups=1: (
            lambda x: node(
                kind,
                x,
                w,
                bias,
                dilations=[dilation] * rank,
                group=groups,
                **window(stride, padding),
            )
        )

    library = SimpleNamespace(
        conv=layer("Conv"),
        deconv=layer("ConvTranspose"),
        relu=lambda x: node("Relu", x),
        clip=lambda *inputs: node("Clip", *inputs),
        leaky_relu=lambda x, slope: node("LeakyRelu", x, alpha=slope),
        prelu=lambda x, slopes: node("PRelu", x, slopes.reshape(-1, *[1] * rank)),
        upsample=lambda x, scale: node("Resize", x, "", [1, 1, *[scale] * rank]),
        pixel_shuffle=lambda x, scale: node("DepthToSpace", x, blocksize=scale, mode="CRD"),
        group_norm=lambda x, n: node("InstanceNormalization", x, np.ones(n), np.zeros(n)),
        concat=lambda inputs: node("Concat", *inputs, axis=1),
        global_avg_pool=lambda x: node("GlobalAveragePool", x),
        max_pool=lambda x, n, *rest: node("MaxPool", x, kernel_shape=[n] * rank, **window(*rest)),
    )
    last = str(build(library)(Value("x")))
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)]
        for name, sizes in (("x", shape), (last, None))
    )
    graph = helper.make_graph(nodes, build.__name__, *ends, constants)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )


def with_convws(build, path, x, **budget):
    net = convws.Network.from_onnx(path, **budget)
    return lambda: net(x)


def with_onnxruntime(build, path, x):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = convws.get_num_threads()
    runtime = onnxruntime.InferenceSession(path, settings)
    return lambda: runtime.run(None, {"x": x})[0]


def with_openvino(build, path, x):
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": convws.get_num_threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def with_torch(build, path, x):
    """Eager, and channels-last where it has that."""
    import torch

    functional, rank = torch.nn.functional, x.ndim - 2
    layout = torch.channels_last if rank == 2 else torch.contiguous_format

    def layer(name):
        def make(w, bias, *settings):
            w, bias = torch.from_numpy(w).contiguous(memory_format=layout), torch.from_numpy(bias)
            return lambda x: getattr(functional, f"{name}{rank}d")(x, w, bias, *settings)

        return make

    library = SimpleNamespace(
        conv=layer("conv"),
        deconv=layer("conv_transpose"),
        relu=torch.relu_,
        clip=torch.clip_,
        leaky_relu=functional.leaky_relu,
        concat=lambda inputs: torch.cat(inputs, 1),
        global_avg_pool=lambda x: x.mean((2, 3), keepdim=True),
        max_pool=getattr(functional, f"max_pool{rank}d"),
    )
    model = torch.inference_mode()(build(library))
    return lambda: model(torch.from_numpy(x).contiguous(memory_format=layout)).numpy()


RUNTIMES = {
    "convws": with_convws,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
    "torch": with_torch,
}
this_process = SimpleNamespace()


def load(runtime, build, shape, path, **budget):
    """Make `this_process.call`. The peak starts after the imports."""
    x = np.random.default_rng(1).standard_normal(shape, "f")
    for module in (runtime, "onnx"):
        importlib.import_module(module)
    if runtime == "convws":
        convws.conv(np.ones((1, 8, 8), "f"), np.ones((1, 1, 3, 3), "f"))  # imports the kernels
    start_peak()
    this_process.call = RUNTIMES[runtime](build, path, x, **budget)


def start_peak():
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    this_process.idle_bytes = status_bytes("VmRSS")


def peak_bytes():
    return status_bytes("VmHWM") - this_process.idle_bytes
