"""A causal network on blocks of audio."""

import numpy as np

import convws

CHANNELS = 32


def causal_network(dilations):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((len(dilations), CHANNELS, CHANNELS, 3), "f") / CHANNELS
    layers = [convws.Conv(w, padding=[(2 * d, 0)], dilation=d) for w, d in zip(weights, dilations)]

    def model(x):
        for layer in layers:
            x = x + convws.nn.relu(layer(x))
        return x

    return convws.Network(model, (1, CHANNELS, None))


DILATIONS = {"none": [1] * 10, "to 16": [1, 2, 4, 8, 16] * 2, "to 512": [2**n for n in range(10)]}


class Block:
    """Ten layers. A push is to be compared with a call, which keeps no state."""

    params = [list(DILATIONS), [64, 480]]
    param_names = ["dilations", "samples"]

    def setup(self, dilations, samples):
        self.net = causal_network(DILATIONS[dilations])
        self.stream = self.net.stream()
        self.x = np.random.default_rng(1).standard_normal((1, CHANNELS, samples), "f")
        self.net(self.x)
        for _ in range(2**12 // samples):  # past the padding at the start
            self.stream.push(self.x)

    def time_push(self, dilations, samples):
        self.stream.push(self.x)

    def time_call(self, dilations, samples):
        self.net(self.x)
