"""Time and workspace of each layer at the default budget."""

import convws

from .workloads import WORKLOADS

ALGORITHMS = ["im2col", "implicit", "auto"]


class Function:
    params = [list(WORKLOADS), ALGORITHMS]
    param_names = ["layer", "algorithm"]

    def setup(self, name, algorithm):
        self.call = WORKLOADS[name].warm_call(algorithm=algorithm)

    def time_call(self, name, algorithm):
        self.call()


class Float64:
    params = ["resnet-56", "unet-3d", "dcgan-up"]
    param_names = ["layer"]

    def setup(self, name):
        self.call = WORKLOADS[name].warm_call("float64")

    def time_call(self, name):
        self.call()


class Prepared:
    params = ["resnet-7", "lenet-single", "dcgan-up"]
    param_names = ["layer"]

    def setup(self, name):
        workload = WORKLOADS[name]
        self.x, w = workload.arrays()
        self.layer = getattr(convws, workload.operation.title())(w, **workload.geometry)
        self.layer(self.x)

    def time_call(self, name):
        self.layer(self.x)


class Workspace:
    params = Function.params
    param_names = Function.param_names
    unit = "bytes"

    def track_bytes(self, name, algorithm):
        return WORKLOADS[name].plan(algorithm=algorithm).workspace_bytes
