"""An installed convws is whole, and does its main job with no optional package."""

import sys
from pathlib import Path

import numpy as np

import convws
from convws.compat.scipy import convolve2d


def files_of(package):
    found = [*package.rglob("*.py"), *package.glob("py.typed")]
    return {path.relative_to(package) for path in found}


installed = Path(convws.__file__).parent
assert installed.is_relative_to(sys.prefix), installed
assert files_of(installed) == files_of(Path(__file__).parents[3] / "convws")

x, w = np.ones((4, 8, 32, 32), np.float32), np.ones((8, 8, 3, 3), np.float32)
y = convws.conv2d(x, w, workspace_mb=1)
assert np.allclose(y, 72, rtol=1e-4)
assert np.allclose(convws.deconv2d(y, w)[:, :, 2:-2, 2:-2], 72 * 72, rtol=1e-4)
assert np.allclose(convws.conv_backward(y, x, w).bias, 4 * 30 * 30 * 72, rtol=1e-4)
assert (convolve2d(x[0, 0], w[0, 0], "valid") == 9).all()
convws.show_config()
