"""Whole networks: textbook ones at their usual size, and published ones in a budget."""

import numpy as np

import convws

from . import models, published


class Models:
    params, param_names = list(models.CASES), ["model"]
    timeout = 180

    def setup(self, name):
        build, shape = models.CASES[name]
        self.net, self.x = convws.Network(build(models.CONVWS), shape), np.ones(shape, "f")
        self.net(self.x)

    def time_call(self, name):
        self.net(self.x)


class PlanInBudget:
    params, param_names = list(published.CASES), ["model"]
    timeout, number, repeat, warmup_time = 600, 1, 3, 0

    def setup(self, name):
        build, self.shape, self.budget = published.CASES[name]
        self.model, self.free = (
            build(models.CONVWS),
            (*self.shape[:2], *[None] * len(self.shape[2:])),
        )

    def network(self):
        return convws.Network(self.model, self.free, workspace_mb=self.budget)

    def time_plan(self, name):
        self.network().plan(self.shape)

    def track_work(self, name):
        return self.network().plan(self.shape).work

    track_work.unit = "ratio"


class RunInBudget:
    params, param_names = list(published.CASES), ["model"]
    timeout, number, repeat, warmup_time = 600, 1, 3, 0

    def setup(self, name):
        build, shape, budget = published.CASES[name]
        self.net = convws.Network(build(models.CONVWS), shape, workspace_mb=budget)
        self.x = np.random.default_rng(0).standard_normal(shape, "f")

    def time_call(self, name):
        self.net(self.x)
