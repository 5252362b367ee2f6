"""Time and workspace of the backward pass."""

import numpy as np

import convws

from .workloads import WORKLOADS


class Backward:
    params = [["resnet-56", "mobilenet-depthwise", "dcgan-up"], ["x", "w", "bias"]]
    param_names = ["layer", "gradient"]

    def setup(self, name, gradient):
        workload = WORKLOADS[name]
        self.plan = workload.plan(backward=True, needs=(gradient,))
        arrays = (np.ones(self.plan.output_shape, np.float32), *workload.arrays())
        backward = getattr(convws, f"{workload.operation}_backward")
        self.call = lambda: backward(*arrays, needs=(gradient,), **workload.geometry)
        self.call()

    def time_call(self, name, gradient):
        self.call()

    def track_bytes(self, name, gradient):
        return self.plan.workspace_bytes

    track_bytes.unit = "bytes"
