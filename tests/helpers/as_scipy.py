"""A pytest plugin that puts the drop-ins in SciPy's place, for SciPy's own tests."""

from scipy import signal
from scipy._lib._array_api import xp_capabilities_table

from convws.compat import scipy as ours

for name in ours.__all__:
    xp_capabilities_table[getattr(ours, name)] = xp_capabilities_table[getattr(signal, name)]
    setattr(signal, name, getattr(ours, name))
