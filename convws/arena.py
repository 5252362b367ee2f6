"""Fixed offsets in one arena for buffers whose lifetimes are known."""

from convws._arena import Placement, place

__all__ = ["Placement", "place"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that help() and pickles name only public things
del _name
