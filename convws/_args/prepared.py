"""The packed weights that a layer keeps between calls, and the bound on them."""

import math
from typing import TYPE_CHECKING, Any

from convws._args.operands import Array, Spec, address, aligned_bytes
from convws._core.geometry import DType
from convws._core.plan import MIB

if TYPE_CHECKING:
    from convws._cpu.schedule import Packing

# With its snapshot, a layer holds at most this many times its weights, or else this many bytes.
_GROWTH, _SMALL_BYTES = 8, 4 * MIB


def prepared_limit(w: Spec, bias_bytes: int, compute: DType) -> int:
    """Return the bytes that the bound leaves for packed weights, beside the snapshot."""
    weights, stored = math.prod(w[0]), w[1]
    bound = max(_GROWTH * weights * compute.itemsize, _SMALL_BYTES)
    return max(0, bound - weights * stored.itemsize - bias_bytes)


class PackedWeights:
    """The forms of one layer's weights that were used most lately, up to a limit.

    The dictionary is replaced and never changed, so threads and interrupts need no lock. Threads
    that race each pack the same bytes, and one's may be dropped.
    """

    def __init__(self) -> None:
        self._forms: dict[Any, Array] = {}  # the latest last

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self._forms.values())

    def get(self, packing: "Packing", w: Array, limit: int) -> Array:
        """Return the packed weights. Hold them while they are read, since they may be evicted."""
        forms = self._forms
        if (packed := forms.get(packing.form)) is not None and len(forms) == 1:
            return packed
        room, kept = limit - packing.buffer.nbytes, []
        for form, other in reversed(forms.items()):
            if other is not packed and (room := room - other.nbytes) >= 0:
                kept.append((form, other))
        if packed is None:
            self._forms = forms = dict(reversed(kept))  # free first, so that the bound always holds
            packed, scratch = map(aligned_bytes, (packing.buffer.nbytes, packing.schedule.nbytes))
            arrays = {"w": w, "packed": packed, "workspace": scratch}
            packing.schedule.run({name: address(array) for name, array in arrays.items()})
        self._forms = dict([*reversed(kept), (packing.form, packed)])
        return packed
