"""SciPy's own tests pass with the drop-ins in its functions' places."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# All but one that wants a warning of NaNs spreading, and thousands of lengths. ndimage's
# narrower integers are left to the fuzzer, since each takes seconds to compile.
CHOSEN = {
    "signal.tests.test_signaltools": (
        "(TestConvolve or FFTConvolve or OAConvolve or TestAllFreq or TestCorrelate "
        "or TestResample or resample_poly or gh_22684) "
        "and not (test_fft_nan or manylens or OAConvolve and (2d or 3d))"
    ),
    "signal.tests.test_upfirdn": "",
    "ndimage.tests.test_filters": (
        "(correlate or convolve or gauss or uniform or extend or filter_axes or multiple_modes "
        "or sobel or prewitt or laplace) "
        "and not (int8 or int16 or int32)"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("module", CHOSEN)
def test_scipys_own_tests_pass(module, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "as_scipy", "-p", "no:cacheprovider"]
    command += ["--pyargs", f"scipy.{module}", "-k", CHOSEN[module]]
    shutil.copy(Path(__file__).parents[1] / "helpers/as_scipy.py", tmp_path)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
