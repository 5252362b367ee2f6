"""Whole networks in one planned arena.

network.py     `Network`, which checks a call
inputs.py      a model's inputs, as a caller names them
functions.py   `convws.nn`
limits.py      the memory that a network may use, and its leases
operators/     everything that a step can do
onnx/          a file as a model
building/      a model as a graph
planning/      the graph in stages and tiles, placed in an arena
running/       a plan on the caller's arrays
streaming/     the rolling loop, on an input that comes in blocks
"""

from convws._network.limits import WorkspaceWarning
from convws._network.network import Network

__all__ = ["Network", "WorkspaceWarning"]
