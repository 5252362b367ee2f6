"""What a new process pays before its first result."""

import os
import subprocess
import sys
import tempfile

FIRST_CALL = """
import numpy as np
import convws
convws.conv2d(np.ones((1, 8, 32, 32), "float32"), np.ones((8, 8, 3, 3), "float32"), padding=1)
"""


def timeraw_import():
    return "import convws"


class FirstResult:
    """From the interpreter's start to its exit."""

    params = ["cold", "warm"]
    param_names = ["cache"]
    # A second call in one sample would find the cache warm.
    number = 1
    warmup_time = 0
    repeat = 2
    rounds = 1

    def setup(self, cache):
        self.folder = tempfile.TemporaryDirectory()
        if cache == "warm":
            self.time_process(cache)

    def teardown(self, cache):
        self.folder.cleanup()

    def time_process(self, cache):
        environment = os.environ | {"CONVWS_CACHE_DIR": self.folder.name}
        subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, check=True)
