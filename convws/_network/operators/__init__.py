"""The operators, a family to a file. Every module here is imported, which registers its nodes.

A file has all that is particular to its operators: the `Operation`, with its span along an axis and
its kernels; the function that works out its shape and applies it; and the readers of its ONNX
nodes. Those functions take arguments that `convws.nn` or a reader has already checked.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
