"""Whole networks in one planned arena: trace a model, simplify it, place its tensors, and run."""

from convws._network.network import Network

__all__ = ["Network"]
