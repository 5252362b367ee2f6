"""Pairs of timings whose ratio matters."""

import convws

from .workloads import ALL_WORKLOADS, conv, deconv


class BigBlur:
    """float64 should take about twice float32's time, even on a small budget."""

    params = ["float32", "float64"]
    param_names = ["dtype"]

    def setup(self, dtype):
        blur = conv((1, 1, 256, 256), (1, 1, 31, 31), padding=15)
        self.call = blur.warm_call(dtype, workspace_mb=4)

    def time_call(self, dtype):
        self.call()


class GroupedDeconv:
    """Depthwise does 1/512 of the arithmetic, so it should be far faster than dense."""

    params = [1, 512]
    param_names = ["groups"]

    def setup(self, groups):
        geometry = {"stride": 3, "padding": 2, "output_padding": 1, "groups": groups}
        self.call = deconv((16, 512, 32), (512, 512 // groups, 6), **geometry).warm_call()

    def time_call(self, groups):
        self.call()


class Threads:
    """The layers at batch 1 show whether the work splits within a sample."""

    params = [["resnet-56", "mobilenet-dw", "pix2pix-up", "psf-63"], ["one", "all"]]
    param_names = ["layer", "threads"]

    def setup(self, name, threads):
        self.all_threads = convws.get_num_threads()
        convws.set_num_threads(1 if threads == "one" else self.all_threads)
        self.call = ALL_WORKLOADS[name].warm_call()

    def teardown(self, name, threads):
        convws.set_num_threads(self.all_threads)

    def time_call(self, name, threads):
        self.call()
