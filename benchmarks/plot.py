"""Plots the error rate against the time per frame."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def plot_errors_against_time(points, path):
    """Write an SVG. `points` maps a name to (time relative to the peer, summed error rate)."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (name, point) in enumerate(sorted(points.items(), key=lambda item: item[1])):
        axes.plot(*point, "o", color="dimgrey" if name == "peer" else "tab:blue")
        offset = 0, -15 if index % 2 else 8  # so that adjacent labels do not overlap
        axes.annotate(name, point, xytext=offset, textcoords="offset points", ha="center")
    axes.set(
        xlabel="Time a 640×480 frame, as a share of the peer's",
        ylabel="Errors summed over seven sets, %",
        xscale="log",
        xlim=(0.05, 150),
        ylim=(0, 1.15 * max(errors for _, errors in points.values())),
        title="Lower and further left is better",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
