"""ONNX files as exporters write them, damaged and hostile ones, and pickles."""

import itertools
import os
import pickle
import random

import numpy as np
import onnx
import pytest

import convws
from allocation import peak_bytes
from convws import Network
from convws._network.planning.stage import Stage
from onnx_models import assert_like_onnx_runtime, export, make_model, onnx_runtime

SHAPE = (1, 3, 12, 14)
X = np.random.default_rng(0).standard_normal(SHAPE, "f")


def small_model(shape=SHAPE):
    return make_model("c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", shape, w=(4, 3, 3, 3))


def saved_apart(folder):
    path = folder / "model.onnx"
    onnx.save(small_model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_every_kind_of_source(tmp_path):
    model, path = small_model(), saved_apart(tmp_path)
    expected = assert_like_onnx_runtime(model, SHAPE)(X)
    listed, as_node = small_model(), small_model()
    listed.graph.input.insert(0, onnx.helper.make_tensor_value_info("w", 1, (4, 3, 3, 3)))
    constant = onnx.helper.make_node("Constant", [], ["w"], value=as_node.graph.initializer.pop())
    as_node.graph.node.insert(0, constant)
    for source in (path, str(path), model.SerializeToString(), listed, as_node):
        np.testing.assert_array_equal(Network.from_onnx(source)(X), expected)
    assert model == small_model()


def test_symbolic_sizes_are_free_and_input_shape_overrides():
    free = small_model(("n", 3, "h", "w"))
    for shape in (SHAPE, (3, 3, 5, 40)):
        assert_like_onnx_runtime(free, shape)
    with pytest.raises(ValueError, match=r"\(N, 3, 12, 14\)"):
        Network.from_onnx(small_model())(X[..., 1:])
    assert Network.from_onnx(small_model(), (1, 3, None, 13))(X[..., 1:]).shape == (1, 4, 12, 13)
    assert Network.from_onnx(small_model(), dtype="float64")(X).dtype == "float64"


def test_a_constant_map_serves_every_sample_of_a_larger_batch():
    model = make_model("c = Conv(x, w) y = Add(c, k)", SHAPE, w=(4, 3, 1, 1), k=(1, 4, 12, 14))
    found = Network.from_onnx(model, (3, *SHAPE[1:]))(X.repeat(3, 0))
    np.testing.assert_allclose(found, onnx_runtime(model, X)[0].repeat(3, 0), atol=1e-5)


def test_a_slice_of_a_symbolic_batch_is_kept():
    model = make_model("y = Gather(x, first)", ("n", *SHAPE[1:]), first=[0])
    assert_like_onnx_runtime(model, (5, *SHAPE[1:]), input_shape=SHAPE)


def test_an_integer_input_may_be_moved_before_its_cast(dtype):
    def of_bytes(body):
        model = make_model(body, SHAPE)
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        return Network.from_onnx(model, dtype=dtype)

    x = (40 * np.abs(X)).astype("uint8")
    found = of_bytes("t = Transpose<perm=[0,3,1,2]>(x) y = Cast<to=1>(t)")(x)
    np.testing.assert_array_equal(found, x.transpose(0, 3, 1, 2).astype(dtype), strict=True)
    found = of_bytes("t = Mul(x, x) y = Cast<to=1>(t)")(x)
    np.testing.assert_array_equal(found, (x * x).astype(dtype), strict=True)  # it wraps


def test_several_outputs():
    body = "a = Relu(x) b = Sigmoid(a)"
    assert_like_onnx_runtime(make_model(body, SHAPE, outputs="float b, float a"), SHAPE)


def test_a_pickle_needs_no_file(tmp_path):
    net = Network.from_onnx(saved_apart(tmp_path), (1, 3, None, None), workspace_mb=0)
    stored = pickle.dumps(net)
    (tmp_path / "w.bin").unlink()
    copy = pickle.loads(stored)
    np.testing.assert_array_equal(copy(X), net(X))
    assert copy.plan(X) == net.plan(X)
    assert copy.enlarged


def test_one_error_lists_all_that_is_unsupported():
    body = (
        '[first] a = Tan(x) [second] b = Resize<mode="quintic">(a, , s) c = Relu(b) '
        "[third] d = Conv(c, c) [fourth] y = LeakyRelu<novel=1>(d)"
    )
    with pytest.raises(ValueError, match="not supported") as caught:
        Network.from_onnx(make_model(body, ("n", 3, "h", "w"), s=[1, 1, 2.0, 2.0]))
    assert str(caught.value).splitlines()[1:] == [
        "  Tan 'first': this operation",
        "  Resize 'second': attribute mode='quintic'",
        "  Conv 'third': input w that is not a constant",
        "  LeakyRelu 'fourth': attribute novel",
    ]


def test_the_list_has_each_kind_once_and_what_follows_a_refused_node():
    body = (
        "a = Tan(x) b = Tan(a) c = Clip(b, b) d = Clip(c, c) e = NonZero(d) "
        "f = Gather(d, e) y = Dropout(f, half, yes)"
    )
    with pytest.raises(ValueError, match="not supported") as caught:
        Network.from_onnx(make_model(body, SHAPE, half=0.5, yes=True))
    assert str(caught.value).splitlines()[1:] == [
        "  Tan 'a' and 1 more: this operation",
        "  Clip 'c' and 1 more: input min that is not a constant",
        "  NonZero 'e': this operation",
        "  Gather 'f': input indices that is not a constant",
        "  Dropout 'y': training mode",
    ]


FREE = ("n", 3, "h", "w")
INVALID = {
    'y = LeakyRelu<alpha="hi">(x)': "attribute alpha that is not of type FLOAT",
    "y = Elu<alpha=[1.0, 2.0]>(x)": "attribute alpha that is not of type FLOAT",
    "y = Softmax<axis=1.5>(x)": "attribute axis that is not of type INT",
    "y = MaxPool(x)": "no attribute kernel_shape",
    "y = MaxPool<kernel_shape=[2]>(x)": "must have 3 axes",
    "y = MaxPool<kernel_shape=[2,2], strides=[0,1]>(x)": "attribute strides",
    "y = Conv<strides=[2]>(x, w)": "strides must have 2 items",
    "y = Conv<group=3>(x, w)": "take 9 channels, not 3",
    "y = Conv(x, w, half)": "are not",
    "y = Conv(x, )": "1 inputs|no input W",
    "y = Relu(x, x)": "2 inputs",
    "y = Gelu(x)": "in opset 17",
    "y = Reshape(x, half)": "input shape of float32",
    "y = Reshape(x, negative)": "is not a shape",
    "y = Flatten<axis=5>(x)": "axis 5",
    "y = Gemm(x, matrix)": "must have 2 axes",
    "y = Resize(x, , , negative)": "sizes must be 4 positive",
    "y = Resize(x, , , huge) z = Relu(x)": "sizes must be 4 positive",
    "y = Resize(x, , shrinking)": "scales must be 4 positive",
    "y, z = Split<axis=1>(x)": "3 elements cannot be split",
    "y, z = MaxPool<kernel_shape=[2,2]>(x)": "a second output",
    "a = Relu(y) y = Relu(a)": "cycle",
    "y = Relu(x) y = Neg(x)": "defines 'y' twice",
    "y = Relu(nothing)": "reads .'nothing'.",
}


@pytest.mark.parametrize("shape", [SHAPE, FREE], ids=["fixed", "free"])
@pytest.mark.parametrize("body", INVALID)
def test_an_invalid_node_is_refused_at_load(body, shape):
    constants = {"w": (6, 3, 3, 3), "matrix": (14, 2), "half": [0.5], "negative": [1, 3, -8, 14]}
    constants |= {"huge": [1, 3, -(10**7), 1024], "shrinking": [1, 1, -1.0, 1]}
    outputs = "float y, float z" if "z =" in body else "float y"
    with pytest.raises(ValueError, match=INVALID[body]):
        Network.from_onnx(make_model(body, shape, outputs=outputs, **constants))


def test_a_model_that_fails_only_at_the_trial_sizes_loads():
    model = make_model("f = Flatten(x) y = Gemm(f, w)", FREE, w=(3 * 12 * 14, 2))
    assert_like_onnx_runtime(model, SHAPE)


def test_a_batch_norm_in_training_mode_is_refused():
    body = "y, a, b, c, d = BatchNormalization(x, k, k, k, k)"
    with pytest.raises(ValueError, match="training mode"):
        Network.from_onnx(make_model(body, SHAPE, opset=9, k=[1.0, 2, 3]))


def test_nodes_may_come_in_any_order():
    net = Network.from_onnx(make_model("y = Neg(a) a = Relu(x)", SHAPE))
    np.testing.assert_array_equal(net(X), -np.maximum(X, 0))


FUNCTIONS = """
<domain: "local", opset_import: ["": 17]>
leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
<domain: "local", opset_import: ["": 17]>
plain <slope> (x, top) => (y) { a = LeakyRelu<alpha: float = @slope>(x) y = Clip(a, , top) }
<domain: "local", opset_import: ["": 17, "local": 1]>
outer <k> (x) => (y) { a = local.leak<slope: float = @k>(x) y = local.leak(a) }
"""


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("leak", 0.5),
        ("leak<slope=0.25>", 0.25),
        ("plain", 0.01),
        ("outer", 0.25),
        ("outer<k=3.0>", 1.5),
    ],
)
def test_a_functions_attribute_is_given_or_has_a_default(call, slope):
    net = Network.from_onnx(make_model(f"a = Neg(x) y = local.{call}(a)", [1], functions=FUNCTIONS))
    for each in (net, pickle.loads(pickle.dumps(net))):
        np.testing.assert_allclose(each([1.0]), [-slope], rtol=1e-6)


@pytest.mark.parametrize(("inner", "reason"), [(1, "100000 nodes"), (0, "recursion")])
def test_functions_that_multiply_or_never_end(inner, reason):
    functions = "".join(
        f'<domain: "local", opset_import: ["local": 1]> f{i} (x) => (y) '
        f"{{ a = local.f{i + inner}(x) y = local.f{i + inner}(a) }}"
        for i in range(40)
    )
    with pytest.raises(ValueError, match=reason):
        Network.from_onnx(make_model("y = local.f0(x)", SHAPE, functions=functions))


def test_an_if_on_sizes_takes_its_branch_at_each_size():
    body = """s = Shape<start=3>(x) narrow = Equal(s, one)
        y = If<
            then_branch = a () => (float r) <int64[1] last = {3}> { r = Squeeze(x, last) },
            else_branch = b () => (float r) { n = Neg(x) r = Relu(n) }
        >(narrow)"""
    net = Network.from_onnx(make_model(body, FREE, one=[1]))
    for each in (net, pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(each(X[..., :1]), X[..., 0], strict=True)
        np.testing.assert_array_equal(each(X), np.maximum(-X, 0), strict=True)


def test_torchs_squeeze_of_free_sizes(tmp_path):
    pytest.importorskip("torch")
    how = {"dynamo": False, "dynamic_axes": {"x": {0: "n", 1: "c", 2: "t"}}}
    path = export(lambda x: x.squeeze(1).relu(), (2, 1, 9), tmp_path / "model.onnx", **how)
    assert "If" in {node.op_type for node in onnx.load(path).graph.node}
    for shape in ((3, 1, 20), (3, 2, 20)):
        assert_like_onnx_runtime(path, shape)


@pytest.mark.parametrize(
    ("start", "size"),
    [
        (b"", 3 * 2**30),
        (b"", 2**30),
        (b"PK\3\4", 2**30),
        (b"\x08\x08\x3a\xff\xff\xff\xff\7", 2**30),
    ],
    ids=["too large", "zeros", "zip", "cut short"],
)
def test_another_kind_of_file_is_not_read_whole(start, size, tmp_path):
    with open(path := tmp_path / "model.onnx", "wb") as file:
        file.write(start)
        file.truncate(size)

    def load():
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            Network.from_onnx(path)

    Network.from_onnx(small_model())  # its imports are not to be counted
    assert peak_bytes(load) < 2**20


def test_external_data_is_read_no_further_than_its_tensor(tmp_path):
    model = onnx.load(path := saved_apart(tmp_path), load_external_data=False)
    del model.graph.initializer[0].external_data[1:]  # its offset and length
    path.write_bytes(model.SerializeToString())
    expected = Network.from_onnx(path)(X)
    os.truncate(tmp_path / "w.bin", 2**28)
    assert peak_bytes(lambda: Network.from_onnx(path)) < 2**24
    np.testing.assert_array_equal(Network.from_onnx(path)(X), expected)


def test_a_vast_declared_length_is_planned_from_a_few_tiles(monkeypatch):
    walk, count = Stage.walk, itertools.count()

    def counted(*arguments):
        assert next(count) < 2000
        return walk(*arguments)

    monkeypatch.setattr(Stage, "walk", counted)
    body = "a = Conv<pads=[1,1]>(x, w) y = Conv<pads=[1,1]>(a, w)"
    net = Network.from_onnx(make_model(body, (1, 1, 2**42), w=(1, 1, 3)))
    assert net.plan((1, 1, 2**42)).output_shape == (1, 1, 2**42)
    assert not net.enlarged


def test_a_second_input_is_named():
    model = make_model("y = Add(x, mask)", SHAPE)
    model.graph.input.append(onnx.helper.make_tensor_value_info("mask", 1, SHAPE))
    with pytest.raises(ValueError, match=r"2 inputs.*mask"):
        Network.from_onnx(model)(X)


def test_a_damaged_file_is_a_value_error_or_still_a_model():
    whole, rng, refused = small_model().SerializeToString(), random.Random(0), 0
    damaged = [whole[:length] for length in range(0, len(whole), 37)]
    for at in (rng.randrange(len(whole)) for _ in range(300)):
        damaged.append(whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :])
    for data in damaged:
        try:
            Network.from_onnx(data, SHAPE)(X)
        except ValueError:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_stays_in_the_models_folder(how, tmp_path):
    model = onnx.load(saved_apart(tmp_path), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "w.bin")
    location = {"relative": "../w.bin", "absolute": str(tmp_path / "w.bin"), "link": "link.bin"}
    model.graph.initializer[0].external_data[0].value = location[how]
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        Network.from_onnx(inner / "model.onnx")


def test_a_model_and_its_data_may_be_links_into_a_download_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    expected = Network.from_onnx(saved_apart(snapshot))(X)
    for digest, name in enumerate(["model.onnx", "w.bin"]):
        (snapshot / name).rename(blobs / str(digest))
        (snapshot / name).symlink_to(f"../blobs/{digest}")
    np.testing.assert_array_equal(Network.from_onnx(snapshot / "model.onnx")(X), expected)
    (blobs / "1").rename(tmp_path / "elsewhere")
    (blobs / "1").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="outside the model's folder"):
        Network.from_onnx(snapshot / "model.onnx")


def test_external_data_that_is_short_or_has_no_folder(tmp_path):
    path = saved_apart(tmp_path)
    with pytest.raises(ValueError, match="pass the model's path"):
        Network.from_onnx(path.read_bytes())
    (tmp_path / "w.bin").write_bytes(bytes(8))
    with pytest.raises(ValueError, match=r"not a valid ONNX model.*w\.bin is cut short"):
        Network.from_onnx(path)


@pytest.mark.parametrize("node", ["ConstantOfShape(s)", "Expand(one, s)", "Tile(one, s)"])
def test_a_tiny_file_folds_no_gigabytes(node):
    body = f"c = {node} m = ReduceMax(c) y = Add(x, m)"
    model = make_model(body, SHAPE, s=[50_000, 50_000], one=[[1.0]])

    def load():
        with pytest.raises(ValueError, match="too much memory"):
            Network.from_onnx(model)

    Network.from_onnx(small_model())  # its imports are not to be counted
    assert peak_bytes(load) < 2**24


def test_a_source_of_another_type():
    with pytest.raises(TypeError, match="a path, bytes or a ModelProto"):
        Network.from_onnx(convws.nn.relu)


def torch_model(torch):
    nn, functional = torch.nn, torch.nn.functional

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8)),
                *(nn.Hardswish(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.PReLU(8)),
            )
            self.low = nn.Sequential(
                *(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU()),
                *(nn.ConvTranspose2d(16, 16, 2, 2), nn.InstanceNorm2d(16), nn.SiLU()),
            )
            self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))

        def forward(self, x):
            skip = self.stem(x * 0.5)
            low = functional.interpolate(self.low(skip), size=skip.shape[2:], mode="bilinear")
            both = torch.cat([skip, low], 1)
            return functional.pixel_shuffle(both, 2), self.head(both).softmax(1)

    torch.manual_seed(0)
    return Model().eval()


@pytest.mark.parametrize(
    "how",
    [
        {"dynamo": False, "opset_version": 11},
        {"dynamo": False, "opset_version": 20},
        pytest.param({"dynamo": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_torchs_exporters(how, tmp_path):
    torch = pytest.importorskip("torch")
    if how["dynamo"]:
        pytest.importorskip("onnxscript")
    free = {"x": {2: "h", 3: "w"}}
    path = export(torch_model(torch), SHAPE, tmp_path / "model.onnx", dynamic_axes=free, **how)
    assert_like_onnx_runtime(path, SHAPE)
    net = assert_like_onnx_runtime(path, (1, 3, 150, 170), workspace_mb=2)
    assert not net.enlarged
