"""`resample_poly` beside SciPy's, on a minute of audio: `python -m compare.resampling`."""

from functools import partial

import numpy as np
from scipy import signal

from benchmarks.signals import RATES, operands
from convws.compat import scipy as drop_in

from .measuring import markdown_table, median_seconds

SAMPLES = 60 * 44100
SIGNALS = {
    "float32": ((SAMPLES,), "float32"),
    "float64": ((SAMPLES,), "float64"),
    "int16, stereo": ((SAMPLES, 2), "int16"),
    "float32, one second": ((44100,), "float32"),
}


def race(up, down, shape, dtype):
    (x,) = operands([shape], dtype)
    calls = [partial(module.resample_poly, x, up, down) for module in (drop_in, signal)]
    np.testing.assert_allclose(*(call() for call in calls), rtol=0, atol=1e-3)
    ours, theirs = np.median([list(map(median_seconds, calls)) for _ in range(5)], axis=0)
    return f"{theirs / ours:.1f} ({1e3 * ours:.1f} ms)"


if __name__ == "__main__":
    rows = [(f"{up}:{down}", *(race(up, down, *x) for x in SIGNALS.values())) for up, down in RATES]
    print(markdown_table(("up:down", *SIGNALS), rows))
