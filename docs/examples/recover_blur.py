"""Recover an unknown blur kernel from sharp and blurred images, by gradient descent."""

import numpy as np

import convws

rng = np.random.default_rng(0)
sharp = rng.standard_normal((4, 1, 96, 96), np.float32)
offsets = np.arange(-3, 4, dtype=np.float32)
blur = np.exp(-(offsets[:, None] ** 2) / 2 - offsets**2 / 6)[None, None]
blur /= blur.sum()

pool = convws.WorkspacePool()
settings = {"padding": "same", "padding_mode": "reflect", "workspace_mb": 1, "pool": pool}
pool.reserve(
    convws.plan_conv(sharp, blur, **settings),
    convws.plan_conv(sharp, blur, backward=True, needs=("w",), **settings),
)
allocations = pool.stats().allocations
blurred = convws.conv2d(sharp, blur, **settings)

guess = np.zeros_like(blur)
for step in range(31):
    residual = convws.conv2d(sharp, guess, **settings) - blurred
    gradients = convws.conv_backward(residual, sharp, guess, needs=("w",), **settings)
    guess -= 0.5 * gradients.w / residual.size
    if step % 10 == 0:
        print(f"step {step:2}: mean squared error {np.mean(residual**2):.1e}")

print(f"largest error in the kernel: {np.abs(guess - blur).max():.1e}")
print(f"pool allocations in the loop: {pool.stats().allocations - allocations}")
assert np.allclose(guess, blur, atol=1e-5)
