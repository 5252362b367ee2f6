"""The comparison as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import convws
from benchmarks.workloads import ALL_WORKLOADS

from ..measuring import markdown_table
from .contenders import CONTENDERS, PEERS, budget

RIVALS = {"convws call": ("torch", "SciPy FFT"), "convws layer": tuple(PEERS)}


def ratio(seconds, ours):
    rivals = [seconds[name] for name in RIVALS[ours] if name in seconds]
    return min(rivals) / seconds[ours] if rivals and ours in seconds else None


def cases(results, options):
    rows = []
    for case, seconds in results.items():
        workload = ALL_WORKLOADS[case]
        plan = workload.plan(**budget(options))
        times = [f"{seconds[name] * 1e3:.3f}" if name in seconds else "-" for name in CONTENDERS]
        ratios = [f"{value:.2f}" if (value := ratio(seconds, ours)) else "-" for ours in RIVALS]
        workspace = f"{plan.workspace_bytes / 2**20:.2f}"
        rows.append([case, workload.group, plan.algorithm, workspace, *times, *ratios])
    header = [
        "case",
        "group",
        "algorithm",
        "workspace, MiB",
        *CONTENDERS,
        "call ratio",
        "layer ratio",
    ]
    legend = (
        "Times are in milliseconds; the algorithm and workspace are the call's. Above 1, convws\n"
        "leads: the call against the faster of torch and SciPy, the layer against the fastest peer."
    )
    return f"{legend}\n\n{markdown_table(header, rows)}"


def means(results):
    groups = {}
    for case, seconds in results.items():
        groups.setdefault(ALL_WORKLOADS[case].group, []).append(seconds)
    groups["all"] = list(results.values())
    rows = [
        [
            group,
            len(members),
            *_mean_and_worst(members, "convws call"),
            *_mean_and_worst(members, "convws layer"),
        ]
        for group, members in groups.items()
    ]
    header = ["group", "cases", "call, geometric mean", "worst", "layer, geometric mean", "worst"]
    return markdown_table(header, rows)


def _mean_and_worst(members, ours):
    ratios = [value for seconds in members if (value := ratio(seconds, ours))]
    return (f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}") if ratios else ("-", "-")


def machine(options):
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    processor = model[1] if model else platform.processor() or platform.machine()
    versions = [f"Python {platform.python_version()}", f"convws {convws.__version__}"]
    distributions = metadata.packages_distributions()
    for module in ("numpy", "numba", "torch", "onnxruntime", "scipy", "cv2"):
        versions += [
            f"{name} {metadata.version(name)}" for name in distributions.get(module, [])[:1]
        ]
    limit = "default" if options.workspace_mb is None else f"{options.workspace_mb:g} MiB"
    return (
        f"{processor}, {os.cpu_count()} logical CPUs, {platform.system()}. "
        f"Threads: {options.threads}. Budget: {limit}.\n{', '.join(versions)}."
    )
