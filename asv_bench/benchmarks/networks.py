"""Whole networks, and one in tiles."""

import numpy as np

import convws

from .models import CASES, CONVWS, unet


class Models:
    params, param_names = list(CASES), ["model"]
    timeout = 180

    def setup(self, name):
        build, shape = CASES[name]
        self.net, self.x = convws.Network(build(CONVWS), shape), np.ones(shape, "f")
        self.net(self.x)

    def time_call(self, name):
        self.net(self.x)


class TiledUNet:
    """Sixteen times the pixels of the smaller image are in the larger."""

    params, param_names = [[512, 2048], [16, 64]], ["side", "workspace_mb"]
    timeout = 180

    def setup(self, side, workspace_mb):
        self.x = np.ones((1, 1, side, side), "f")
        self.net = convws.Network(unet(CONVWS), self.x.shape, workspace_mb=workspace_mb)

    def time_call(self, side, workspace_mb):
        self.net(self.x)

    def track_arena_bytes(self, side, workspace_mb):
        return self.net.arena_bytes

    track_arena_bytes.unit = "bytes"
