"""Time and workspace of each layer at the default budget."""

from .workloads import ALL_WORKLOADS, WORKLOADS, conv

ALGORITHMS = ["im2col", "implicit", "auto"]


class Function:
    params = [list(WORKLOADS), ALGORITHMS]
    param_names = ["layer", "algorithm"]

    def setup(self, name, algorithm):
        self.call = WORKLOADS[name].warm_call(algorithm=algorithm)

    def time_call(self, name, algorithm):
        self.call()


class Winograd:
    params = ["resnet-56", "resnet-7", "bottleneck-expand", "f64-resnet-56", "grad-resnet-56"]
    param_names = ["layer"]

    def setup(self, name):
        self.call = ALL_WORKLOADS[name].warm_call(algorithm="winograd")

    def time_call(self, name):
        self.call()


class FFT:
    params = ["gabor-bank", "psf-63", "fir-1025"]
    param_names = ["layer"]

    def setup(self, name):
        self.call = ALL_WORKLOADS[name].warm_call(algorithm="fft")

    def time_call(self, name):
        self.call()


class TinyCall:
    """Next to no arithmetic, so this is the fixed cost of a call."""

    def setup(self):
        workload = conv((1, 1, 4, 4), (1, 1, 3, 3))
        self.x, w = workload.arrays()
        self.call, self.layer = workload.warm_call(), workload.layer(w)
        self.layer(self.x)

    def time_function(self):
        self.call()

    def time_layer(self):
        self.layer(self.x)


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
        self.layer = workload.layer(w)
        self.layer(self.x)

    def time_call(self, name):
        self.layer(self.x)


class Workspace:
    params = Function.params
    param_names = Function.param_names
    unit = "bytes"

    def track_bytes(self, name, algorithm):
        return WORKLOADS[name].plan(algorithm=algorithm).workspace_bytes
