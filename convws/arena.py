"""Fixed offsets in one arena for buffers whose lifetimes are known.

>>> convws.arena.place([(8, 0, 1), (8, 1, 2)]).size
8
"""

from convws._arena import Placement, place
from convws._naming import publish as _publish

__all__ = ["Placement", "place"]

_publish(__name__)
