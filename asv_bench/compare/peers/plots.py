"""The two pictures of the report."""

from statistics import geometric_mean

from .contenders import PEERS

DOTS_PER_INCH = 85  # keeps each file under 80 KB


def _figure(width, height):
    from matplotlib.figure import Figure

    return Figure((width, height), DOTS_PER_INCH, layout="constrained")


def _plain_ticks(axis):
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def plot_peers(results, path):
    """A row per peer and a dot per case. Backward cases have no layer, and use the call."""
    figure = _figure(8, 4.4)
    axes, labels = figure.subplots(), []
    for peer in PEERS:
        ratios = [
            seconds[peer] / seconds.get("convws layer", seconds["convws call"])
            for seconds in results.values()
            if peer in seconds
        ]
        if ratios:
            row, mean = len(labels), geometric_mean(ratios)
            heights = [row + (index % 5 - 2) * 0.09 for index in range(len(ratios))]
            colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
            axes.scatter(ratios, heights, 18, colors, alpha=0.75, linewidths=0)
            axes.vlines(mean, row - 0.33, row + 0.33, "black")
            labels.append(f"{peer}\nmean {mean:.2f}")
    axes.axvline(1, color="gray", linestyle="--", linewidth=1)
    axes.set_xscale("log", base=2)
    _plain_ticks(axes.xaxis)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_title("A dot per case, and a bar at the geometric mean")
    axes.set_xlabel("peer's time over convws's (prepared layer, or backward call)")
    figure.savefig(path)


def plot_budgets(curves, path):
    figure, lines = _figure(9, 3.4), {}
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (layer, algorithms) in zip(panels, curves.items()):
        for index, (algorithm, curve) in enumerate(algorithms.items()):
            if curve:
                style = "k:" if algorithm == "auto" else f"C{index}o-"
                milliseconds = [seconds * 1e3 for seconds in curve.values()]
                (lines[algorithm],) = axes.plot(list(curve), milliseconds, style, markersize=4)
        axes.set(title=layer, xlabel="budget, MiB", xscale="log")
        axes.set_yscale("log", base=2)
        _plain_ticks(axes.xaxis)
        _plain_ticks(axes.yaxis)
    panels[0].set_ylabel("milliseconds")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    figure.savefig(path)
