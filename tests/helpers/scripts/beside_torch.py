"""Calls between torch's, and in a child forked after them, leave torch's settings alone."""

import multiprocessing

import torch
from workload import W, X, check

torch.set_num_threads(2)
for scale in range(5):
    assert (torch.conv2d(torch.from_numpy(X), torch.from_numpy(W)) == 144).all()
    check(scale)
assert torch.get_num_threads() == 2
child = multiprocessing.get_context("fork").Process(target=check)
child.start()
child.join()
assert child.exitcode == 0
print("ok")
