"""The packed weights that a layer keeps between calls, and the bound on them."""

import math
from collections.abc import Callable, Hashable

from convws._core.arrays import Array, Spec, aligned_bytes
from convws._core.geometry import DType
from convws._core.plan import MIB

# With its snapshot, a layer holds at most this many times its weights, or else this many bytes.
_GROWTH, _SMALL_BYTES = 8, 4 * MIB


def prepared_limit(w: Spec, bias_bytes: int, compute: DType) -> int:
    """Return the bytes that the bound leaves for packed weights, beside the snapshot."""
    weights, own = math.prod(w.shape), w.dtype
    bound = max(_GROWTH * weights * compute.itemsize, _SMALL_BYTES)
    return max(0, bound - weights * own.itemsize - bias_bytes)


class PackedWeights:
    """The forms of one layer's weights that were used most lately, up to a limit.

    The dictionary is replaced and never changed, so threads and interrupts need no lock. Threads
    that race each pack the same bytes, and one's may be dropped.
    """

    def __init__(self) -> None:
        self._forms: dict[Hashable, Array] = {}  # the latest last

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self._forms.values())

    def get(self, form: Hashable, nbytes: int, limit: int, pack: Callable[[Array], None]) -> Array:
        """Return the weights in this form. Hold them while they are read: they may be evicted."""
        forms = self._forms
        if (packed := forms.get(form)) is not None and len(forms) == 1:
            return packed
        room = limit - nbytes
        kept: list[tuple[Hashable, Array]] = []
        for other in reversed(forms):  # by key, so that no variable holds an evicted form
            if other != form and (room := room - forms[other].nbytes) >= 0:
                kept.insert(0, (other, forms[other]))
        if packed is None:
            self._forms = forms = dict(kept)  # free first, so that the bound always holds
            pack(packed := aligned_bytes(nbytes))
        self._forms = dict([*kept, (form, packed)])
        return packed
