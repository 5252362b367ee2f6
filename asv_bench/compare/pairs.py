"""The speed of paired products over that of `"implicit"`, on dense and sparse data."""

import argparse
from functools import partial

import numpy as np

import convws

from .measuring import markdown_table, relative_times

LAYERS = ((256, 64), (512, 128), (64, 256), (1024, 256), (256, 1024))  # inputs, outputs
BATCH, SIDE = 8, 20
DATA = {
    "normal noise": lambda x: x,
    "after ReLU": lambda x: x.clip(0),
    "98% zeros": lambda x: (x - 2).clip(0),
}


def speed_up(x, w, rounds):
    layers = [convws.Conv(w, channels_last=True, algorithm=a) for a in ("winograd", "implicit")]
    return relative_times([partial(layer, x) for layer in layers], rounds)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    rows = [[name] for name in DATA]
    for inputs, outputs in LAYERS:
        x = rng.standard_normal((BATCH, SIDE, SIDE, inputs), np.float32)
        w = rng.standard_normal((outputs, inputs, 1, 1), np.float32)
        for row, change in zip(rows, DATA.values()):
            row.append(f"{speed_up(change(x), w, rounds):.2f}")
    print(markdown_table(["channels", *(f"{a} to {b}" for a, b in LAYERS)], rows))


if __name__ == "__main__":
    main()
