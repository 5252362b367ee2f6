"""A convolution that is large enough to be threaded, and checks its own result."""

import numpy as np

import convws

X = np.ones((2, 16, 66, 66), "float32")
W = np.ones((16, 16, 3, 3), "float32")


def check(scale=1, pool=None):
    """Callers that use different scales notice if they are given the same scratch."""
    y = convws.conv(X * np.float32(scale), W, algorithm="implicit", pool=pool)
    assert y.shape == (2, 16, 64, 64)
    assert (y == 144 * scale).all()


if __name__ == "__main__":
    check()
    print("ok")
