"""The comparison as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import convws

from ..measuring import markdown_table
from .contenders import CONTENDERS, OURS, PEERS, budget

RIVALS = dict.fromkeys(OURS, tuple(PEERS)) | {"convws call": ("torch", "SciPy FFT")}
LABELS = [name.removeprefix("convws ") for name in RIVALS]
SPECIAL = ("float64", "filter", "tiny")  # the other groups are the float32 layers of networks


def ratio(seconds, ours):
    rivals = [seconds[name] for name in RIVALS[ours] if name in seconds]
    return min(rivals) / seconds[ours] if rivals and ours in seconds else None


def cases(results, workloads, options):
    rows = []
    for case, seconds in results.items():
        workload = workloads[case]
        plan = workload.plan(**budget(options))
        times = [f"{seconds[name] * 1e3:.3f}" if name in seconds else "-" for name in CONTENDERS]
        ratios = [f"{value:.2f}" if (value := ratio(seconds, ours)) else "-" for ours in RIVALS]
        workspace = f"{plan.workspace_bytes / 2**20:.2f}"
        rows.append([case, workload.group, plan.algorithm, workspace, *times, *ratios])
    header = ["case", "group", "algorithm", "workspace, MiB", *CONTENDERS, *LABELS]
    legend = (
        "Times are in milliseconds; the algorithm and workspace are the call's. Above 1, convws\n"
        "leads: calls against the faster of torch and SciPy, and layers against the fastest peer."
    )
    return f"{legend}\n\n{markdown_table(header, rows)}"


def means(results, workloads):
    groups = {}
    for case, seconds in results.items():
        groups.setdefault(workloads[case].group, []).append(seconds)
    groups["ordinary float32"] = [s for name in groups if name not in SPECIAL for s in groups[name]]
    rows = [
        [group, len(members), *(_mean_and_worst(members, ours) for ours in RIVALS)]
        for group, members in groups.items()
    ]
    return markdown_table(["group", "cases", *LABELS], rows)


def _mean_and_worst(members, ours):
    ratios = [value for seconds in members if (value := ratio(seconds, ours))]
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else "-"


def machine(options):
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    processor = model[1] if model else platform.processor() or platform.machine()
    versions = [f"Python {platform.python_version()}", f"convws {convws.__version__}"]
    distributions = metadata.packages_distributions()
    for module in ("numpy", "numba", "torch", "onnxruntime", "openvino", "ncnn", "scipy", "cv2"):
        versions += [
            f"{name} {metadata.version(name)}" for name in distributions.get(module, [])[:1]
        ]
    limit = "default" if options.workspace_mb is None else f"{options.workspace_mb:g} MiB"
    return (
        f"{processor}, {os.cpu_count()} logical CPUs, {platform.system()}. "
        f"Threads: {options.threads}. Budget: {limit}.\n{', '.join(versions)}."
    )
