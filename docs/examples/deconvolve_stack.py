"""Richardson-Lucy deconvolution of a 3-D stack of beads, beside the same loop on SciPy."""

import time
import tracemalloc
from functools import partial

import numpy as np
import scipy.signal

import convws
from convws.compat import scipy as signal

STACK, PSF, ITERATIONS = (48, 256, 256), (15, 31, 31), 10


def point_spread():
    axes = np.ogrid[tuple(slice(-(n // 2), n // 2 + 1) for n in PSF)]
    psf = np.exp(-sum((a / (n / 6)) ** 2 for a, n in zip(axes, PSF)))
    return (psf / psf.sum()).astype(np.float32)


def photograph(psf, background):
    rng, scene = np.random.default_rng(0), np.full(STACK, background, np.float32)
    scene.flat[rng.integers(scene.size, size=200)] = 1e5
    return rng.poisson(signal.convolve(scene, psf, "same")).astype(np.float32)


def richardson_lucy(stack, psf, convolve):
    estimate = np.full_like(stack, stack.mean())
    for _ in range(ITERATIONS):
        ratio = convolve(estimate, psf, "same")
        np.divide(stack, np.maximum(ratio, 1e-3, out=ratio), out=ratio)
        estimate *= convolve(ratio, np.flip(psf), "same")
        np.maximum(estimate, 0, out=estimate)  # a fast transform leaves noise around zero
    return estimate


def measure(name, stack, psf, convolve):
    convolve(stack, psf, "same")  # compiles, the first time
    convws.default_pool().trim()
    tracemalloc.start()
    began = time.perf_counter()
    estimate = richardson_lucy(stack, psf, convolve)
    seconds, (_, peak) = time.perf_counter() - began, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"  {name}: {seconds:.2f} s, {peak / 2**20:.0f} MiB, brightest {estimate.max():.0f}")


if __name__ == "__main__":
    for background in (10, 0):
        stack = photograph(psf := point_spread(), background)
        print(f"background {background}, brightest {stack.max():.0f}")
        measure("convws", stack, psf, partial(signal.fftconvolve, workspace_mb=16))
        measure("SciPy ", stack, psf, scipy.signal.fftconvolve)
