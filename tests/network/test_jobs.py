"""Whole jobs: networks in models, several inputs, `pad`, `region`, `profile` and `from_torch`."""

import pickle
import re

import dask.array as da
import numpy as np
import onnx.parser
import pytest
import zarr
from onnx.reference import ReferenceEvaluator

import convws
from convws import Network, nn
from onnx_models import make_model
from problems import MIB
from random_models import InFile, assert_close, draw_model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def unet(rank, channels=1, classes=3):
    def layer(inputs, outputs, **settings):
        w = noise(outputs, inputs, *[3] * rank) / np.float32(3**rank * inputs) ** 0.5
        return convws.Conv(w, padding=1, **settings)

    first, down, deep, last = (
        layer(channels, 8),
        layer(8, 8, stride=2),
        layer(8, 8),
        layer(8, classes),
    )

    def model(x):
        y = nn.relu(first(x))
        return last(y + nn.upsample(deep(nn.max_pool(down(y), 2)), 4))

    return model


def padded(model, x, scale=1):
    sides = [(0, 0), (0, 0), *((0, -n % 4) for n in x.shape[2:])]
    return model(np.pad(x, sides, "reflect"))[:, :, *(slice(n * scale) for n in x.shape[2:])]


def test_a_volume_is_segmented_from_zarr_to_zarr(tmp_path):
    inner = Network(model := unet(3), (1, 1, None, None, None), pad="reflect")

    def segment(volume):
        scores = inner(((volume - volume.mean()) / volume.std())[None, None])
        return scores.argmax(1)[0].astype("uint8")

    volume = (noise(61, 90, 75) * 300 + 2000).astype("uint16")
    x = zarr.create_array(tmp_path / "x", data=volume, chunks=(16, 32, 32))
    out = zarr.create_array(tmp_path / "y", shape=x.shape, dtype="uint8", chunks=(16, 32, 32))
    net = Network(segment, workspace_mb=6)
    net(x, out=out)
    scores = padded(model, ((volume - volume.mean()) / volume.std()).astype("f")[None, None])[0]
    chosen = np.take_along_axis(scores, out[...][None].astype(int), 0)[0]
    np.testing.assert_allclose(chosen, scores.max(0), atol=1e-4)
    plan = net.plan(x, out=out)
    assert plan.arena_bytes <= 6 * MIB
    assert not re.search("(divide|subtract|argmax).* is kept whole", str(plan))
    assert plan.work < 3


def test_a_photo_is_upscaled_from_bytes_to_bytes():
    layers = (
        convws.Conv(noise(16, 3, 3, 3) / 5, padding=1),
        convws.Conv(noise(12, 16, 3, 3) / 12, padding=1),
    )
    esrgan = Network(
        lambda x: nn.pixel_shuffle(layers[1](nn.relu(layers[0](x))), 2), (1, 3, None, None)
    )

    def upscale(photo):
        y = esrgan(photo.transpose(2, 0, 1)[None] / 255)[0].transpose(1, 2, 0)
        return np.rint(np.clip(y * 255, 0, 255)).astype("uint8")

    photo = np.random.default_rng(0).integers(0, 256, (400, 300, 3), "uint8")
    net = Network(upscale, workspace_mb=1)
    found, wanted = net(photo), upscale(photo)
    assert found.dtype == np.uint8
    assert np.abs(found.astype(int) - wanted).max() <= 1
    assert np.mean(found == wanted) > 0.999
    assert net.arena_bytes <= MIB
    assert net.plan(photo).work < 1.2
    lazy = net(da.from_array(photo, (150, 150, 3))).compute()
    tiled = Network(upscale, workspace_mb=0.1, halo=2)(photo)
    for other in (lazy, tiled):
        assert other.dtype == np.uint8
        assert np.mean(other == wanted) > 0.999


@pytest.mark.parametrize("shape", [(1, 1, 33), (2, 1, 30, 41), (1, 1, 9, 12, 14)])
def test_pad(shape):
    model, x = unet(len(shape) - 2), noise(*shape)

    def doubled(x):
        return nn.upsample(model(x), 2)

    for sizes in (None, shape, (1, 1, *[None] * (x.ndim - 2))):
        assert_close([Network(doubled, sizes, pad="reflect")(x)], [padded(doubled, x, 2)])


def test_pad_leaves_a_result_that_is_no_map():
    model, x = unet(2), noise(1, 1, 30, 41)
    found = Network(lambda x: nn.global_avg_pool(model(x)), pad="zeros")(x)
    assert_close([found], [nn.global_avg_pool(model(np.pad(x, [(0, 0), (0, 0), (0, 2), (0, 3)])))])


def test_a_size_that_is_refused_names_the_nearest_and_pad():
    with pytest.raises(ValueError, match=r"\(1, 1, 28, 40\) and \(1, 1, 32, 44\).*pad"):
        Network(unet(2), (1, 1, None, None))(noise(1, 1, 30, 41))


@pytest.mark.parametrize("seed", range(25))
def test_a_region_is_that_part_of_the_result(seed):
    (model, x), rng = draw_model(seed), np.random.default_rng(seed)
    net, wanted = Network(model, x.shape, workspace_mb=rng.choice([0.3, 64])), model(x)
    corners = [[int(rng.integers(n)) for n in y.shape] for y in wanted]
    region = tuple(tuple(slice(n, n + int(rng.integers(1, 30))) for n in each) for each in corners)
    assert_close(net(x, region=region), [y[own] for y, own in zip(wanted, region)])
    files = tuple(InFile(np.zeros_like(y)) for y in wanted)
    net(InFile(x), out=files, region=region)
    for file, y, own in zip(files, wanted, region):
        assert_close([file[own]], [y[own]])
        assert file.writes.sum() == y[own].size
        assert file.writes[own].min() == 1


def test_a_region_reads_and_computes_only_what_it_needs():
    class Counted(InFile):
        read = 0

        def __getitem__(self, index):
            self.read += (part := super().__getitem__(index)).size
            return part

    model, x = unet(2), Counted(noise(1, 1, 400, 400))
    out = np.zeros((1, 3, 400, 400), "f")
    Network(model)(x, out=out, region=np.s_[..., 100:120, -30:])
    assert x.read < 50 * 50
    assert np.count_nonzero(out) == 3 * 20 * 30
    assert Network(model)(x, region=np.s_[:, :, 5:5]).shape == (1, 3, 0, 400)
    with pytest.raises(ValueError, match="step 1"):
        Network(model)(x, region=np.s_[..., ::2])
    with pytest.raises(TypeError, match="slices"):
        Network(model)(x, region=(0, 1))


TWO_INPUTS = """<ir_version: 8, opset_import: ["": 17]>
blend (float[n, 2, h, w] image, bool[n, 1, h, w] mask) => (float[n, 2, h, w] y) {
    r = Relu(image) y = Where(mask, r, image) }"""


def test_several_inputs():
    image, mask = noise(3, 2, 20, 30), noise(3, 1, 20, 30) > 0
    wanted, net = (
        np.where(mask, image.clip(0), image),
        Network.from_onnx(onnx.parser.parse_model(TWO_INPUTS)),
    )
    python = Network(lambda image, mask: np.where(mask > 0, nn.relu(image), image))
    for found in (
        net((image, mask)),
        net({"mask": mask, "image": InFile(image)}),
        pickle.loads(pickle.dumps(net))((image, mask)),
        net((da.from_array(image, 8), mask)).compute(),
        python((image, mask)),
        Network(lambda a, b: net((a, b > 0)), (image.shape, mask.shape))((image, mask)),
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert net.plan({"image": image.shape, "mask": mask}).output_shape == image.shape
    for wrong in (image, (image,), {"image": image}):
        with pytest.raises(ValueError, match="mask"):
            net(wrong)


@pytest.mark.parametrize("workspace_mb", [64, 0.3])
def test_profile(workspace_mb):
    body = (
        "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) d = Conv<pads=[1,1,1,1]>(r, v) y = Softmax(d)"
    )
    model = make_model(body, (1, 16, 200, 100), w=(64, 16, 3, 3), v=(8, 64, 3, 3))
    rows = Network.from_onnx(model, workspace_mb=workspace_mb).profile(noise(1, 16, 200, 100))
    by_name = {row.name: row for row in rows}
    assert {"c", "d", "y"} <= by_name.keys()
    assert by_name["c"].algorithm in ("winograd", "implicit")
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True)
    assert rows[-1].seconds > 0
    assert str(rows).splitlines()[1].startswith(rows[0].name)


def test_attention_holds_the_scores_of_a_few_queries():
    body = "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"
    net, x = Network.from_onnx(make_model(body, (1, 3000, 24)), workspace_mb=2), noise(1, 3000, 24)
    assert_close([net(x)], [nn.softmax(x @ x.transpose(0, 2, 1), -1) @ x])
    assert net.arena_bytes <= 2 * MIB
    assert net.plan(x).work == 1


def test_from_torch():
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(1, 4, 3, 2, 1), torch.nn.BatchNorm2d(4), torch.nn.Dropout()
    module = torch.nn.Sequential(*layers, torch.nn.ConvTranspose2d(4, 2, 2, 2))
    module[0].eval()
    net = Network.from_torch(module, (1, 1, None, None), pad="replicate")
    assert [each.training for each in module] == [False, True, True, True]
    x = noise(2, 1, 31, 40)
    wanted = module.eval()(torch.from_numpy(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)], "edge")))
    for each in (net, pickle.loads(pickle.dumps(net))):
        assert_close([each(x)], [wanted.detach().numpy()[:, :, :31]])

    class BySize(torch.nn.Module):
        def forward(self, x):
            return x * int(x.shape[2])

    with pytest.raises(ValueError, match="depend on the size"):
        Network.from_torch(BySize(), (1, 1, None, None))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("sizes", [[1, 9, 41, 23], [1, 9, 300, 77]])
def test_antialiased_resizing_in_tiles(mode, sizes):
    body = f'r = Relu(x) y = Resize<mode="{mode}", antialias=1, exclude_outside=1>(r, , , s)'
    model, x = make_model(body, (1, 9, 190, 170), opset=18, s=sizes), noise(1, 9, 190, 170)
    wanted = ReferenceEvaluator(model).run(None, {"x": x})
    for workspace_mb in (64, 0.2):
        assert_close([Network.from_onnx(model, workspace_mb=workspace_mb)(InFile(x))], wanted)


def test_a_mask_that_grows_with_the_input_is_computed_in_tiles():
    body = """s = Shape(x) z = ConstantOfShape(s) e = Expand(stripe, s) m = Greater(e, z)
        y = Where(m, x, z)"""
    model = make_model(body, (1, 2, "h", "w"), stripe=(2, 1, 1))
    net, x = Network.from_onnx(model, workspace_mb=2), noise(1, 2, 700, 800)
    assert_close([net(x)], ReferenceEvaluator(model).run(None, {"x": x}))
    assert net.plan((1, 2, 40_000, 40_000)).arena_bytes <= 2 * MIB
    assert net.weight_bytes < MIB


def test_attention_spills_its_keys_and_never_its_scores():
    body = """k = Relu(x) v = Tanh(x) t = Transpose<perm=[0,2,1]>(k) s = MatMul(x, t)
        p = Softmax(s) y = MatMul(p, v)"""
    model, disk = make_model(body, (1, 50_000, 64)), convws.WorkspacePool.on_disk()
    net = Network.from_onnx(model, workspace_mb=8, spill_pool=disk)
    assert not net.enlarged
    assert 0 < net.spilled_bytes <= 2 * 50_000 * 64 * 4
