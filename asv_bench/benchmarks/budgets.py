"""What a budget buys, from none to enough for the whole batch's columns."""

from functools import partial

import convws

from .signals import operands
from .workloads import WORKLOADS


class Sweep:
    params = [["resnet-56", "dcgan-up"], ["im2col", "implicit"], [0, 1, 16, 256]]
    param_names = ["layer", "algorithm", "workspace_mb"]


class Time(Sweep):
    def setup(self, name, algorithm, budget):
        self.call = WORKLOADS[name].warm_call(algorithm=algorithm, workspace_mb=budget)

    def time_call(self, *_):
        self.call()


class Plan(Sweep):
    def setup(self, name, algorithm, budget):
        self.plan = WORKLOADS[name].plan(algorithm=algorithm, workspace_mb=budget)

    def track_workspace_bytes(self, *_):
        return self.plan.workspace_bytes

    track_workspace_bytes.unit = "bytes"

    def track_batch_tile(self, *_):
        return self.plan.batch_tile

    track_batch_tile.unit = "samples"


FILTERS = {
    "signal": ((2**20,), (2**16 + 1,)),
    "image": ((1024, 1024), (255, 255)),
    "volume": ((32, 256, 256), (15, 31, 31)),
}


def filter_call(shapes, **settings):
    x, w = (array[None, None] for array in operands(shapes, "float32"))
    return partial(convws.conv, x, w, padding="same", **settings)


class LargeFilter:
    """The FFT cuts its kernel into parts as the budget shrinks."""

    params = [list(FILTERS), [1, 2, 4, 8, 16, 32, 64]]
    param_names = ["filter", "workspace_mb"]

    def setup(self, name, budget):
        self.call = filter_call(FILTERS[name], workspace_mb=budget)
        self.call()

    def time_call(self, *_):
        self.call()
