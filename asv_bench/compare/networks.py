"""ResNet-18 beside eager torch and ONNX Runtime: `python -m compare.networks`, on Linux."""

import ctypes
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import convws
from benchmarks.networks import resnet18, with_convws

from .measuring import level_child_processes, markdown_table, median_seconds, new_process
from .memory import status_bytes

ROUNDS = 5


def with_torch(x):
    import torch

    def conv(w, bias, stride, padding):
        w, bias = torch.from_numpy(w), torch.from_numpy(bias)
        return lambda x: torch.conv2d(x, w, bias, stride, padding)

    library = SimpleNamespace(
        conv=conv,
        add=torch.Tensor.add_,
        relu=torch.relu_,
        max_pool=torch.max_pool2d,
        global_avg_pool=lambda x: x.mean((2, 3), keepdim=True),
    )
    model = torch.inference_mode()(resnet18(library))
    return lambda: model(torch.from_numpy(x)).numpy()


def with_onnx_runtime(x, keeps_memory=True):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(w, bias, stride, padding):
        names = [f"c{len(constants) + i}" for i in range(2)]
        constants.extend(map(numpy_helper.from_array, (w, bias), names))
        return lambda x: node("Conv", x, *names, strides=[stride] * 2, pads=[padding] * 4)

    def max_pool(x, size, stride, padding):
        return node("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[padding] * 4)

    kinds = {"add": "Add", "relu": "Relu", "global_avg_pool": "GlobalAveragePool"}
    simple = {name: partial(node, kind) for name, kind in kinds.items()}
    last = resnet18(SimpleNamespace(conv=conv, max_pool=max_pool, **simple))("x")
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", x.shape), (last, None))
    ]
    graph = helper.make_graph(nodes, "resnet18", *ends, constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = convws.get_num_threads()
    settings.enable_cpu_mem_arena = keeps_memory
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: runtime.run(None, {"x": x})[0]


CONTENDERS = {
    "convws": with_convws,
    "convws, 16 MiB": partial(with_convws, workspace_mb=16),
    "torch": with_torch,
    "ONNX Runtime": with_onnx_runtime,
}
_this_process = SimpleNamespace()


def prepare(name, batch, **options):
    x = np.random.default_rng(1).standard_normal((batch, 3, 224, 224), "f")
    _this_process.call = CONTENDERS[name](x, **options)
    return _this_process.call()


def peak_of_a_call(name, batch):
    """The resident bytes that a warm call adds, once all idle memory has been given back."""
    prepare(name, batch, **({"keeps_memory": False} if name == "ONNX Runtime" else {}))
    convws.default_pool().trim()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = status_bytes("VmRSS")
    _this_process.call()
    return status_bytes("VmHWM") - idle


def take_turn():
    time.sleep(0.1)  # the last contender's threads stop spinning
    return median_seconds(_this_process.call, 0.3)


def rows(batch):
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in CONTENDERS}
        ready = {
            name: each.submit(prepare, name, batch).result() for name, each in processes.items()
        }
        turns = [
            [each.submit(take_turn).result() for each in processes.values()] for _ in range(ROUNDS)
        ]
    seconds, expected = dict(zip(CONTENDERS, np.min(turns, axis=0))), ready["torch"]
    for name, result in ready.items():
        np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())
        with new_process() as process:
            peak = process.submit(peak_of_a_call, name, batch).result()
        ratio = seconds[name] / seconds["convws"]
        yield batch, name, f"{seconds[name] * 1e3:.1f}", f"{ratio:.2f}", f"{peak / 2**20:.0f}"


if __name__ == "__main__":
    level_child_processes(convws.get_num_threads())
    header = ("batch", "library", "ms", "over convws", "peak of a call, MiB")
    print(markdown_table(header, [*rows(1), *rows(16)]))
