"""Small ONNX models written as text, and ONNX Runtime's answers for them."""

import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import convws


def make_model(body, shape, opset=17, outputs="float y", functions="", **constants):
    """A constant given as a tuple is drawn with that shape."""
    sizes = ", ".join(map(str, shape))
    imports = f'"": {opset}' + (', "local": 1' if functions else "")
    header = f"<ir_version: 10, opset_import: [{imports}]> model (float[{sizes}] x) => ({outputs})"
    model = onnx.parser.parse_model(f"{header} {{ {body} }} {functions}")
    rng = np.random.default_rng(0)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name, value in constants.items():
        array = rng.standard_normal(value, "f") if isinstance(value, tuple) else np.array(value)
        array = array.astype("f") if array.dtype == "float64" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def export(function, shape, path, **how):
    """Export a torch module, or a function of a tensor."""
    import torch

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    module = function if isinstance(function, torch.nn.Module) else Module()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.ones(shape),), str(path), input_names=["x"], **how)
    return str(path)


def onnx_runtime(model, x):
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    runtime = onnxruntime.InferenceSession(source, settings)
    return runtime.run(None, {runtime.get_inputs()[0].name: x})


def assert_like_onnx_runtime(model, shape, **settings):
    x = np.random.default_rng(1).standard_normal(shape, "f")
    net = convws.Network.from_onnx(model, **settings)
    found = result if isinstance(result := net(x), tuple) else [result]
    for result, wanted in zip(found, onnx_runtime(model, x), strict=True):
        tolerance = 1e-4 * np.abs(wanted).max()
        np.testing.assert_allclose(result, wanted, atol=tolerance, rtol=0, strict=True)
    return net
