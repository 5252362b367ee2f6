"""A pytest plugin that puts the drop-ins in SciPy's place, for SciPy's own tests."""

import scipy.ndimage
import scipy.signal
from scipy._lib._array_api import xp_capabilities_table

import convws.compat.ndimage
import convws.compat.scipy

for theirs, ours in ((scipy.signal, convws.compat.scipy), (scipy.ndimage, convws.compat.ndimage)):
    for name in ours.__all__:
        xp_capabilities_table[getattr(ours, name)] = xp_capabilities_table[getattr(theirs, name)]
        setattr(theirs, name, getattr(ours, name))
