"""The time of Winograd at `precision="high"` over that at `"fast"`, on usual and hostile data."""

import argparse
from functools import partial

import numpy as np

import convws

from .measuring import markdown_table, relative_times

LAYERS = (
    (32, 112),
    (48, 80),
    (64, 56),
    (96, 40),
    (128, 28),
    (192, 20),
    (256, 14),
)  # channels, side
BATCH = 8


def high_over_fast(x, w, rounds):
    """Return the ratio for a prepared layer, and that for the function."""
    both = [{"padding": 1, "algorithm": "winograd", "precision": name} for name in ("fast", "high")]
    layers = [partial(convws.Conv(w, **settings), x) for settings in both]
    functions = [partial(convws.conv, x, w, **settings) for settings in both]
    return [relative_times(calls, rounds)[0] for calls in (layers, functions)]


def noise(channels, side):
    rng = np.random.default_rng(0)
    shapes = (BATCH, channels, side, side), (channels, channels, 3, 3)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def hostile(x, w):
    """Data on which most outputs must be summed directly."""
    masked, pruned = np.abs(x), np.abs(w)
    masked[:, 4:], pruned[:, :4] = 0, 0
    bright, blind = x.copy(), w.copy()
    bright[:, :16, ::3, ::3], blind[:, :16] = 1e9, 0
    fading = x * 10 ** np.linspace(0, -30, x.shape[-1], dtype=x.dtype)
    return {"pruned": (masked, pruned), "bright": (bright, blind), "fading": (fading, w)}


def high_over_direct_and_fast(x, w, rounds):
    layer = partial(convws.Conv, w, padding=1)
    layers = [
        layer(algorithm="winograd"),
        layer(algorithm="winograd", precision="fast"),
        layer(algorithm="implicit"),
    ]
    return 1 / relative_times([partial(each, x) for each in layers], rounds).sum()


def trained_layers(path, batch):
    """Yield the input and weights of each 3x3 layer of stride 1, as ONNX Runtime computes them."""
    import onnx
    import onnxruntime

    model = onnx.load(path)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    layers = [
        node.input[:2]
        for node in model.graph.node
        if node.op_type == "Conv"
        and np.shape(weights.get(node.input[1]))[2:] == (3, 3)
        and all(max(a.i, *a.ints, 1) == 1 for a in node.attribute if a.name in ("strides", "group"))
    ]
    names = [x for x, _ in layers]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(names))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = session.run(names, {session.get_inputs()[0].name: batch})
    del session  # its threads spin
    yield from zip(inputs, (weights[w] for _, w in layers))


def show(header, rows):
    cells = [[name, *(f"{ratio:.2f}" for ratio in ratios)] for name, ratios in rows.items()]
    print(markdown_table(header, cells), "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--trained",
        nargs=2,
        metavar=("ONNX", "NPY"),
        help="time this model's layers, on this input",
    )
    arguments = parser.parse_args()
    rounds = arguments.rounds
    if arguments.trained:
        model, batch = arguments.trained
        by_channels = {}
        for x, w in trained_layers(model, np.load(batch)):
            by_channels.setdefault(w.shape[1], []).append(high_over_fast(x, w, rounds))
        rows = {c: [*np.mean(r, 0), np.max(r)] for c, r in by_channels.items()}
        show(["channels", "layer", "function", "worst"], rows)
        return
    usual, worst = {}, {}
    for channels, side in LAYERS:
        x, w = noise(channels, side)
        usual[channels] = high_over_fast(x, w, rounds) + high_over_fast(x.clip(0), w, rounds)
        cases = hostile(x, w)
        worst[channels] = [
            high_over_direct_and_fast(*pair, rounds // 3 + 1) for pair in cases.values()
        ]
    show(["channels", "normal: layer", "function", "after ReLU: layer", "function"], usual)
    print('Over the time of "fast" plus that of "implicit":\n')
    show(["channels", *cases], worst)


if __name__ == "__main__":
    main()
