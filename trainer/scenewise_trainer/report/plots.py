"""The report's plots, as inline SVG. Text stays text, so the browser's fonts show any script."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.metrics import BIN_COUNT

BLUE, ORANGE, GRAY, BLACK = "#1f63a8", "#d97b16", "#b4bcc6", "#1c2530"
MAX_NAMED_CURVES = 10
_MAX_NAMED_LINKS = 30  # with more, the τ plot names only the source textures
_MAX_UNLINKED_NODES = 8  # with more textures, a graph shows only those that have a link
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "scenewise",
    "text.parse_math": False,  # a class may be called $x_1$
    "font.size": 9,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "text.color": BLACK,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class CausalLink(NamedTuple):
    scan_index: int
    source_index: int  # of a texture
    target_index: int
    strength: float  # from 0 to 1


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the report's style, and ignore the user's matplotlibrc. Draw every plot inside it."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def plot_calibration(bins: Sequence[JsonObject], unit: str) -> Markup:
    """Return a reliability diagram and a histogram of `calibration` bins, which count `unit`s."""
    indices, counts, confidences, accuracies = (
        np.array([row[key] for row in bins]) for key in ("bin", "images", "confidence", "accuracy")
    )
    figure = Figure(figsize=(12.8, 3.2))
    diagram, histogram = figure.subplots(1, 2)
    diagram.plot([0, 1], [0, 1], color=GRAY, linestyle="--", linewidth=1)
    diagram.vlines(confidences, confidences, accuracies, color=GRAY, linewidth=1)
    marker_sizes = 12 + 160 * np.sqrt(counts / counts.sum())
    diagram.scatter(confidences, accuracies, marker_sizes, BLUE, clip_on=False, zorder=3)
    diagram.set(ylim=(0, 1), ylabel="accuracy")
    diagram.yaxis.set_major_formatter(PercentFormatter(1))
    bars = histogram.bar((indices + 0.5) / BIN_COUNT, counts, 0.9 / BIN_COUNT, color=BLUE)
    histogram.bar_label(bars, [str(count) for count in counts], fontsize=8, padding=2)
    histogram.set(ylabel=f"{unit}s")
    histogram.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in (diagram, histogram):
        axes.set(xlim=(0, 1), xlabel="score of the predicted class")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(figure)


def plot_tau(
    tau: NDArray, is_selected: NDArray, classes: Sequence[str], textures: Sequence[str], vmax: float
) -> Markup:
    """Return a heatmap of one scan's τ, with selected links in blue and the others in gray.

    Both arrays have shape (classes, links). The color scale ends at `vmax`.
    """
    class_count, link_count = tau.shape
    figure = Figure(figsize=(9, max(0.6, class_count * (0.24 if class_count <= 20 else 0.17))))
    axes, colorbar_axes = figure.add_axes((0, 0, 0.96, 1)), figure.add_axes((0.975, 0, 0.015, 1))
    norm = PowerNorm(0.5, 0, vmax or 1)
    for is_hidden, colors in (is_selected, ["#59616b"]), (~is_selected, ["#4d9be0", "#073d75"]):
        colormap = LinearSegmentedColormap.from_list("", ["#ffffff", *colors])
        values = np.ma.masked_where(is_hidden, tau)
        image = axes.imshow(values, colormap, norm, aspect="auto", interpolation="none")
    figure.colorbar(image, colorbar_axes, ticks=MaxNLocator(2 if class_count < 6 else 4))
    colorbar_axes.set_title("F", fontsize=9)
    axes.set_yticks(range(class_count), classes)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(True)
    links_per_source = len(textures) - 1
    if link_count <= _MAX_NAMED_LINKS:
        names = [f"{source} → {target}" for source, target in permutations(textures, 2)]
        axes.set_xticks(range(link_count), names, rotation=40, ha="right", rotation_mode="anchor")
    else:
        is_vertical = sum(map(len, textures)) > 100
        centers = (np.arange(len(textures)) + 0.5) * links_per_source - 0.5
        axes.set_xticks(centers, textures, rotation=90 * is_vertical, fontsize=8)
        axes.set_xlabel("from this texture, to each of the others in order")
    boundaries = np.arange(links_per_source, link_count, links_per_source) - 0.5
    axes.vlines(boundaries, -0.5, class_count - 0.5, BLACK, linewidth=0.4)
    return _render_svg(figure)


def plot_causal_graph(textures: Sequence[str], links: Sequence[CausalLink]) -> Markup:
    """Return a graph with the textures on a circle, and one arrow per link, the first on top."""
    figure = Figure(figsize=(2.4, 2.4))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35))
    axes.set_axis_off()
    linked = {index for link in links for index in (link.source_index, link.target_index)}
    nodes = sorted(linked) if len(textures) > _MAX_UNLINKED_NODES else range(len(textures))
    angles = np.linspace(0, 2 * np.pi, len(nodes), endpoint=False)
    positions = dict(zip(nodes, np.column_stack([np.sin(angles), np.cos(angles)]), strict=True))
    axes.scatter(np.sin(angles), np.cos(angles), 14, BLACK)
    for node, position in positions.items():
        x, y = 1.19 * position
        y += 0.16 * (len(textures[node]) > 3 and abs(y) < 0.6)  # a long name would cover its node
        axes.text(x, y, textures[node], ha="center", va="center", fontsize=8)
    for link in reversed(links):
        arrow = FancyArrowPatch(
            tuple(positions[link.source_index]),
            tuple(positions[link.target_index]),
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={0.12 + 0.16 * link.scan_index}",
            mutation_scale=8,
            shrinkA=3,
            shrinkB=3,
            linewidth=0.4 + 2.4 * link.strength,
            color=(BLUE, ORANGE)[link.scan_index],
        )
        axes.add_artist(arrow)
    return _render_svg(figure, is_cropped=False)


def plot_fitness(curves: NDArray, classes: Sequence[str]) -> Markup:
    """Return a plot of the genetic algorithm's fitness. `curves` has shape (classes, generations).

    The MAX_NAMED_CURVES classes with the lowest final fitness are colored and named.
    """
    figure = Figure(figsize=(9, 3))
    axes = figure.subplots()
    order = np.argsort(-curves[:, -1], kind="stable")
    generations, named = np.arange(1, curves.shape[1] + 1), order[-MAX_NAMED_CURVES:]
    for row in order[:-MAX_NAMED_CURVES]:
        axes.step(generations, curves[row], where="post", color=GRAY, linewidth=0.6)
    lines = [axes.step(generations, curves[row], where="post", clip_on=False)[0] for row in named]
    # The names are set afterwards, because a legend may drop labels that start with an underscore.
    legend = axes.legend(lines, "-" * len(lines), loc=(1.02, 0), frameon=False)
    for text, row in zip(legend.get_texts(), named, strict=True):
        text.set_text(classes[row])
    axes.set(xlabel="generation", ylabel="best fitness", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_svg(figure)


def _render_svg(figure: Figure, is_cropped: bool = True) -> Markup:
    """Return the `<svg>` element of `figure`, optionally cropped to its content."""
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    bbox, buffer = "tight" if is_cropped else None, io.StringIO()
    figure.savefig(buffer, format="svg", bbox_inches=bbox, transparent=True, metadata=metadata)
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])  # matplotlib has escaped its text
