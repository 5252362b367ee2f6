"""Python holds its import lock around a finder, and fails if that has been released."""

import importlib
import os
import sys

import convws


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "colorsys":
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            print("ok" if convws.plan_conv((1, 4, 8, 8), (4, 4, 3, 3)).algorithm else "no plan")


sys.meta_path.insert(0, Finder())
importlib.import_module("colorsys")
