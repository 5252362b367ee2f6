"""Fixed offsets in one arena for buffers whose lifetimes are known.

>>> convws.arena.place([(8, 0, 1), (8, 1, 2)]).size
8
"""

from convws._api.naming import publish as _publish
from convws._memory.arena import Placement, place

__all__ = ["Placement", "place"]

_publish(__name__)
