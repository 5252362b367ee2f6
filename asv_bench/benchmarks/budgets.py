"""What a budget buys, from none to enough for the whole batch's columns."""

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
