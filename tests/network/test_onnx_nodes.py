"""ONNX's operations, against its own cases and against ONNX Runtime."""

import itertools
import math
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import convws
from convws._network.building.recording import UnsupportedError
from convws._network.operators.onnx_nodes import NODES
from onnx_models import assert_like_onnx_runtime, make_model, onnx_runtime

IMAGE = (2, 4, 21, 26)
W = (8, 4, 3, 3)
DISPUTED = (
    # It counts taps beyond the padding, which ONNX Runtime and torch do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Spelled out, their sums are float16, which cannot hold what the answers need.
    "test_logsoftmax_small_log_probability_float16",
)


def with_inputs(case, count):
    """Return the model with its later inputs as constants, its first inputs, and the answers."""
    inputs, answers = case.data_sets[0]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for described, value in zip(model.graph.input[count:], inputs[count:]):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.array(value), described.name)
        )
    return model, tuple(inputs[:count]) if count > 1 else inputs[0], answers


def is_plain(value):
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"


@pytest.mark.slow
def test_every_node_case_is_right_or_refused():
    """Each runs with one input, and with all of them."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passed, wrong = set(), {}
    for case in cases:
        kinds, inputs = {node.op_type for node in case.model.graph.node}, case.data_sets[0][0]
        values = [*inputs, *case.data_sets[0][1]]
        if not (inputs and all(map(is_plain, values)) and kinds <= {*NODES, "Constant"}):
            continue
        if not inputs[0].size or case.name.startswith(DISPUTED):
            continue
        for count in {1, len(inputs)}:
            model, x, answers = with_inputs(case, count)
            try:
                found = convws.Network.from_onnx(model)(x)
                for result, answer in zip(found if answers[1:] else [found], answers, strict=True):
                    np.testing.assert_allclose(result, answer, 1e-3, 1e-5, strict=True)
            except UnsupportedError:
                continue
            except (AssertionError, ValueError) as error:
                wrong[case.name, count] = error
            passed |= kinds
    assert not wrong, "\n".join(f"{case}: {str(error)[:300]}" for case, error in wrong.items())
    assert set(NODES) - passed <= {
        "Cast",
        "CastLike",
        "Not",
        "Swish",
    }  # which have no case of our kind


GRAPHS = {
    "conv": (
        "y = Conv<pads=[0,1,2,3], strides=[2,1], dilations=[1,2]>(x, w, b)",
        {"w": W, "b": (8,)},
    ),
    "same_lower": (
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,2], group=2>(x, w)',
        {"w": (6, 2, 2, 3)},
    ),
    "deconv": (
        "y = ConvTranspose<strides=[2,3], output_padding=[1,2], pads=[1,0,0,2], group=2>(x, w)",
        {"w": (4, 3, 3, 4)},
    ),
    "output_shape": (
        "y = ConvTranspose<strides=[2,2], output_shape=[42,52]>(x, w)",
        {"w": (4, 2, 3, 3)},
    ),
    "batch norm": (
        "c = Conv(x, w) v = Mul(a, a) n = BatchNormalization(c, a, b, b, v) y = Relu(n)",
        {"w": W, "a": (8,), "b": (8,)},
    ),
    "group norm by reshaping": (
        "r = Reshape(x, s) n = InstanceNormalization(r, a, b) z = Shape(x) y = Reshape(n, z)",
        {"s": [0, 2, -1], "a": (2,), "b": (2,)},
    ),
    "hardswish spelled out": (
        "c = Conv(x, w) a = Add(c, three) k = Clip(a, zero, six) m = Mul(c, k) y = Div(m, six)",
        {"w": W, "three": 3.0, "zero": 0.0, "six": 6.0},
    ),
    "gelu spelled out": (
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        {"root": 2**0.5, "one": 1.0, "half": 0.5},
    ),
    "squeeze and excite": (
        "m = ReduceMean<axes=[2,3]>(x) c = Conv(m, w) g = HardSigmoid(c) y = Mul(x, g)",
        {"w": (4, 4, 1, 1)},
    ),
    "channels last": (
        "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) "
        "u = Transpose<perm=[0,2,3,1]>(c) y = Add(u, b)",
        {"w": (5, 26, 3, 3), "b": (5,)},
    ),
    "head": (
        "p = GlobalAveragePool(x) f = Flatten(p) d = Dropout(f) g = Gemm<transB=1>(d, w, b) "
        "m = MatMul(g, w) y = Softmax(m)",
        {"w": (7, 4), "b": (7,)},
    ),
    "shape arithmetic": (
        "p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x) s = Shape(x) "
        'r = Resize<mode="linear">(p, , , s) y = Sum(r, x, x)',
        {},
    ),
    "a mean cut short": (
        "y = AveragePool<kernel_shape=[3,4], strides=[3,3], pads=[1,1,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        {},
    ),
    "split and join": ("a, b = Split<axis=1>(x) r = Relu(a) y = Concat<axis=1>(b, r, x)", {}),
    "slice and pad": (
        's = Slice(x, a, b, axes, steps) y = Pad<mode="reflect">(s, pads)',
        {"a": [-2, 1], "b": [0, 99], "axes": [2, 3], "steps": [-2, 3], "pads": [0, 0, 1, 2] * 2},
    ),
    "a dilated maximum": (
        "y = MaxPool<kernel_shape=[3,4], dilations=[2,9], pads=[2,3,1,0], strides=[2,1]>(x)",
        {},
    ),
    "logic": ("g = Greater(x, a) n = Not(g) e = Exp(x) y = Where(n, e, x)", {"a": (26,)}),
    "labels": ("m = ArgMax<axis=1>(x) y = Cast<to=1>(m)", {}),
    "layer norm": (
        "c = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(c) y = LayerNormalization(t, a, b)",
        {"w": (19, 4, 3, 3), "a": (19,), "b": (19,)},
    ),
    "attention": (
        "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
        {},
    ),
    "gather": ("y = Gather<axis=2>(x, i)", {"i": [3, 2, 1, 1, 1, 8, -1, 0, 2, 4]}),
    "tile": ("y = Tile(x, n)", {"n": [1, 2, 3, 1]}),
    "cubic": ('y = Resize<mode="cubic">(x, , s)', {"s": [1, 1, 2.5, 1.5]}),
    "depth to space": ("c = Conv(x, w) y = DepthToSpace<blocksize=2>(c)", {"w": W}),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name):
    body, constants = GRAPHS[name]
    model = make_model(body, IMAGE, **constants)
    for workspace_mb in (1024, 0):
        assert_like_onnx_runtime(model, IMAGE, workspace_mb=workspace_mb)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(coordinates):
    modes = [("linear", "floor"), ("nearest", "floor"), ("nearest", "round_prefer_ceil")]
    for (mode, rounding), scales in itertools.product(modes, [(2.0, 4.0), (0.5, 1.75)]):
        how = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
        body = f'y = Resize<mode="{mode}", {how}>(x, , s)'
        assert_like_onnx_runtime(make_model(body, (1, 3, 16, 8), s=[1, 1, *scales]), (1, 3, 16, 8))


def test_opset_9():
    body = (
        "p = Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x) c = Clip<min=0.0, max=1.0>(p) "
        "s = Slice<starts=[1], ends=[3], axes=[1]>(c) "
        'u = Upsample<mode="linear">(s, k) y = Softmax(u)'
    )
    assert_like_onnx_runtime(make_model(body, IMAGE, opset=9, k=[1, 1, 2.0, 3.0]), IMAGE)


@pytest.mark.parametrize(("axes", "shape"), [([1, 0], (1, 1, 2, 2)), ([3, 0], (1, 2, 2, 1))])
def test_unsqueeze_of_a_constant_takes_axes_in_any_order(axes, shape):
    body = f"c = Unsqueeze<axes={axes}>(k) y = Add(x, c)"
    net = convws.Network.from_onnx(make_model(body, [1], opset=11, k=[[0.0, 1], [2, 3]]))
    np.testing.assert_array_equal(net([0]), np.arange(4, dtype="f").reshape(shape), strict=True)


@pytest.mark.parametrize("source", ["x", "k"])
def test_split_with_an_output_that_has_no_name(source):
    body = f"a, b, c = Split({source}) s = Slice(x, zero, two) d = Sub(s, s) y = Add(c, d)"
    model = make_model(body, [6], k=np.arange(6.0), zero=[0], two=[2])
    model.graph.node[0].output[0] = ""
    np.testing.assert_array_equal(convws.Network.from_onnx(model)(np.arange(6)), [4, 5])


@pytest.mark.parametrize("opset", [10, 13, 18, 19, 21])
@pytest.mark.parametrize("kind", ["int8", "uint8", "int32"])
def test_quantized_weights_are_folded(kind, opset):
    shape, axis = ((), "") if opset < 13 else ((4,), "<axis=0>")
    constants = {
        "q": np.arange(16, dtype=kind).reshape(4, 4, 1, 1),
        "scale": np.resize([0.5, 0.25, 2, 3], shape),
        "zero": np.resize([0] if kind == "int32" else [1, 2, 3, 4], shape).astype(kind),
    }
    body = f"w = DequantizeLinear{axis}(q, scale, zero) y = Conv(x, w)"
    assert_like_onnx_runtime(make_model(body, IMAGE, opset, **constants), IMAGE)


@pytest.mark.parametrize(
    ("alpha", "weight", "value"), [(1e3, 1e3, 1e-3), (1e5, 1, 1e-2), (1e-3, 1e3, 1e3)]
)
def test_float16_gemm_overflows_only_if_its_result_does(alpha, weight, value):
    constants = {"w": np.full((4, 3), weight, "f2"), "c": np.ones(3, "f2")}
    body = f"y = Gemm<alpha={float(alpha)}, beta=2.0>(x, w, c)"
    model = make_model(body, (2, 4), outputs="float16 y", **constants)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    x = np.full((2, 4), value, "f2")
    (wanted,) = onnx_runtime(model, x)
    assert np.isfinite(wanted).all()
    np.testing.assert_allclose(convws.Network.from_onnx(model)(x), wanted, rtol=2e-3, strict=True)


@pytest.mark.parametrize(("node", "opset"), [("Resize(x, , s)", 17), ("Upsample(x, s)", 9)])
def test_a_resized_length_is_exact_beyond_float32(node, opset):
    net = convws.Network.from_onnx(make_model(f"y = {node}", (1, 1, "t"), opset, s=[1, 1, 2.0]))
    assert net.plan((1, 1, 2**24 + 1)).output_shape == (1, 1, 2**25 + 2)


@pytest.mark.parametrize(("pad", "stride"), [(8192, 1), (16384, 8192)])
def test_a_pool_with_vast_dilations_and_pads(pad, stride):
    how = f"kernel_shape=[3,3], dilations=[8192,8192], pads={[pad] * 4}, strides={[stride] * 2}"
    net = convws.Network.from_onnx(make_model(f"y = MaxPool<{how}>(x)", (1, 1, 8, 8)))
    x = -np.arange(1, 65, dtype="f").reshape(1, 1, 8, 8)
    np.testing.assert_array_equal(net(x), x if stride == 1 else np.full((1, 1, 3, 3), -1))
    assert net.arena_bytes < (2**16 if stride == 1 else 2**22)


@pytest.mark.parametrize("pads", [[2**30, 2**30], [1, 2**31 - 1]])
def test_a_pool_whose_taps_all_miss_the_input(pads):
    body = f"y = MaxPool<kernel_shape=[2], dilations=[{2**31}], pads={pads}>(x)"
    net = convws.Network.from_onnx(make_model(body, (1, 1, 1)))
    assert net.arena_bytes < 2**16
    assert net([[[1.0]]]) == -np.inf


def on_bytes(node, **constants):
    """A division shows whether the node's result is still an integer."""
    body = f"n = {node} y = Div(n, two)"
    model = make_model(body, (1, 1, 8), outputs="uint8 y", two=np.uint8(2), **constants)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    return model


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resized_integers_stay_integers(mode):
    model = on_bytes(f'Resize<mode="{mode}">(x, , s)', s=[1, 1, 1.5])
    x = np.array([[[0, 255, 255, 0, 0, 7, 14, 100]]], "u1")
    (wanted,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(convws.Network.from_onnx(model)(x), wanted, strict=True)


def test_a_dilated_and_padded_pool_of_integers():
    model = on_bytes("MaxPool<kernel_shape=[2], dilations=[2], pads=[1, 1]>(x)")
    x = np.array([[[9, 3, 200, 1, 0, 7, 5, 6]]], "u1")
    found = convws.Network.from_onnx(model)(x)
    np.testing.assert_array_equal(found, *onnx_runtime(model, x), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_erf_is_accurate_at_every_scale(dtype):
    x = np.concatenate([[0], np.logspace(-30, 0.7, 999), -np.linspace(0.3, 0.7, 200)]).astype(dtype)
    net = convws.Network.from_onnx(make_model("y = Erf(x)", (1, "n")), dtype=dtype)
    wanted = [math.erf(value) for value in x]
    np.testing.assert_allclose(net(x[None])[0], wanted, rtol=8 * np.finfo(dtype).eps)
