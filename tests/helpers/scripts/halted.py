"""Ctrl-C stops a task of the FFT in the middle of seconds of direct sums."""

import signal

import numpy as np

import convws

signal.signal(signal.SIGALRM, signal.default_int_handler)
w = np.ones((1, 1, 1023, 1023), np.float32)
x = np.ones((1, 1, 2040, 2040), np.float32)
# Too many to take out, in every tile, and they swamp nearly every output.
x[..., ::2, :9] = x[..., ::2, -9:] = 1e25
layer = convws.Conv(w, algorithm="fft")
clean = layer(np.ones_like(x))

out = np.full_like(clean, -1)
signal.setitimer(signal.ITIMER_REAL, 0.5)
try:
    layer(x, out=out)
except KeyboardInterrupt:
    assert (out == -1).all(), "a task ran to its end"
    assert np.array_equal(layer(np.ones_like(x)), clean)
    print("ok")
