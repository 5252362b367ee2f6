"""Running Python in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import convws
from pages import ROOT

SCRIPTS = ROOT / "tests/helpers/scripts"
# Only there to turn a hang into a failure, so far above any cold start.
HANG_SECONDS = 180


def run_python(*arguments, **environment):
    """What the process printed. It must exit cleanly."""
    defaults = {"PYTHONPATH": str(Path(convws.__file__).parents[1]), "CONVWS_NUM_THREADS": "3"}
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *arguments],
        cwd=SCRIPTS,
        env=os.environ | defaults | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=HANG_SECONDS)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # forked children too
            raise
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output.strip()
