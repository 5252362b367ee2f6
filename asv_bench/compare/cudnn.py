"""convws beside cuDNN on one GPU, in float32: run `python -m compare.cudnn` in asv_bench/.

cuDNN is called through PyTorch, with TF32 off and free to pick its fastest algorithm in any amount
of memory. PyTorch may run a depthwise layer with a kernel of its own.
"""

import argparse
import statistics
import sys
from importlib.util import find_spec

import convws
from benchmarks.workloads import WORKLOADS

GOAL = 0.7  # of cuDNN's speed
ROUNDS, CALLS_PER_ROUND = 7, 20
TOLERANCE = 1e-4  # of the largest output; cuDNN's Winograd and FFT round more than plain sums


def obstacle():
    """Why the comparison cannot run here, or None."""
    if not find_spec("torch"):
        return "PyTorch is not installed"
    import torch

    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    if not torch.backends.cudnn.is_available():
        return "PyTorch was built without cuDNN"
    if not find_spec("numba_cuda"):
        return "numba-cuda is not installed; the extras cuda12 and cuda13 bring it"
    return None


def milliseconds(call):
    """The median time of a call among others queued back to back, with any wait for the host."""
    import torch

    rounds = []
    for _ in range(ROUNDS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(CALLS_PER_ROUND):
            call()
        stop.record()
        stop.synchronize()
        rounds.append(start.elapsed_time(stop) / CALLS_PER_ROUND)
    return statistics.median(rounds)


def compare(workload, workspace_mb):
    """Milliseconds for convws and for cuDNN, and how far their results differ."""
    import torch

    x, w = (torch.as_tensor(array, device="cuda") for array in workload.arrays())
    family = {"conv": "conv", "deconv": "conv_transpose"}[workload.operation]
    torch_function = getattr(torch.nn.functional, f"{family}{w.ndim - 2}d")
    function = getattr(convws, workload.operation)

    def theirs():
        return torch_function(x, w, **workload.geometry)

    def ours():
        # Both results come from PyTorch's allocator, so that neither side waits for the driver.
        out = torch.empty_like(expected)
        return function(x, w, **workload.geometry, workspace_mb=workspace_mb, out=out)

    # These first calls also pay for compiling, for the pool, and for cuDNN's search.
    expected = theirs().contiguous()
    error = float((ours() - expected).abs().max() / expected.abs().max())
    return milliseconds(ours), milliseconds(theirs), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workspace-mb", type=float, default=1024, help="convws's budget, in MiB")
    workspace_mb = parser.parse_args().workspace_mb
    if reason := obstacle():
        print(f"Nothing was measured: {reason}.")
        return
    import torch

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(
        f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, "
        f"PyTorch {torch.__version__}, workspace_mb={workspace_mb:g}"
    )
    print(f"{'layer':<22}{'convws ms':>10}{'cuDNN ms':>10}{'speed ratio':>13}")
    ratios = []
    for name, workload in WORKLOADS.items():
        ours, theirs, error = compare(workload, workspace_mb)
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the results differ by {error:.1e} of the largest output")
        ratios.append(theirs / ours)
        print(f"{name:<22}{ours:>10.3f}{theirs:>10.3f}{ratios[-1]:>13.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean {mean:.2f}: the goal of {GOAL} is {'met' if mean >= GOAL else 'missed'}")


if __name__ == "__main__":
    main()
