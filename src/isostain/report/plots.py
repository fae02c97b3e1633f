"""The report's plots, as SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from isostain.evaluation.probes import MEASURES, Probes
from isostain.evaluation.scoring import Scores
from isostain.evaluation.segmenters import FALSE_POSITIVE_RATES, NucleiEvaluation
from isostain.evaluation.tables import escape_unprintable

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "isostain",  # makes the output deterministic
    "text.parse_math": False,  # group names may contain dollar signs
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MAX_GROUP_COLORS, _MAX_VECTOR_POINTS, _PANELS_PER_ROW = 10, 150, 4
_MARKERS = {"nuclei_lab": ("o", "nuclei"), "eosin_lab": ("x", "eosin")}


def plot_chroma(scores: Scores) -> bytes:
    """Plot the color of each image's nuclei and eosin in the a*b* plane, with a panel for each method."""
    method_count = len(scores.methods)
    column_count, row_count = min(method_count, _PANELS_PER_ROW), -(-method_count // _PANELS_PER_ROW)
    groups = (
        scores.groups if len(scores.groups) <= _MAX_GROUP_COLORS else {"": list(range(len(scores.cases)))}
    )
    rasterized = len(scores.cases) > _MAX_VECTOR_POINTS
    with _open_figure(max(2.7 * column_count, 7.5), 3.0 * row_count + 0.5) as (figure, file):
        panels = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).ravel()
        for panel in panels[method_count:]:
            panel.remove()
        for panel, method, values in zip(panels, scores.methods, scores.values.T, strict=False):
            for field, (marker, _) in _MARKERS.items():
                for group_index, members in enumerate(groups.values()):
                    _, a, b = values[field][members].T
                    size, alpha = (2, 0.4) if rasterized else (4, 0.8)
                    panel.plot(
                        a, b, marker, color=f"C{group_index}", ms=size, alpha=alpha, rasterized=rasterized
                    )
            panel.set_title(escape_unprintable(method))
            panel.grid(alpha=0.25)
        figure.supylabel("b*: blue to yellow", size=9)
        figure.supxlabel("a*: green to red", size=9)
        legend_entries = [
            (Line2D([], [], color="0.3", marker=symbol, ls=""), name) for symbol, name in _MARKERS.values()
        ]
        if len(groups) > 1:
            legend_entries += [
                (Line2D([], [], color=f"C{i}", lw=5), escape_unprintable(name)[:24])
                for i, name in enumerate(groups)
            ]
        figure.legend(*zip(*legend_entries, strict=True), loc="outside right upper")
    return file.getvalue()


def plot_roc(evaluation: NucleiEvaluation) -> bytes:
    """Plot each method's ROC curve, averaged over the images; dashed without its spatial prior."""
    with _open_figure(5, 4.2) as (figure, file):
        panel = figure.subplots()
        panel.plot([0, 1], [0, 1], color="0.8", lw=1)
        for name, curve in evaluation.curves.items():
            method, _, prior_suffix = name.partition(",")
            color = f"C{evaluation.methods.index(method)}"
            panel.plot(
                np.append(0, FALSE_POSITIVE_RATES),
                np.append(0, curve),
                "--" if prior_suffix else "-",
                c=color,
                label=name,
            )
        panel.set(xlabel="False positive rate", ylabel="True positive rate", xlim=(-0.01, 1), ylim=(0, 1.01))
        if evaluation.curves:
            panel.legend(loc="lower right")
    return file.getvalue()


def plot_probes(probes: Probes) -> bytes:
    """Plot each method's change from the original, with its interval, in a panel for each measure."""
    methods = probes.methods[:0:-1]
    with _open_figure(1.5 + 3 * len(probes.measures), 1.1 + 0.3 * len(methods)) as (figure, file):
        for panel, measure in zip(
            figure.subplots(1, len(probes.measures), sharey=True), probes.measures, strict=True
        ):
            value, low, high = 100 * np.array([probes.estimate_gain(method, measure) for method in methods]).T
            panel.axvline(0, color="0.6", lw=1)
            panel.hlines(range(len(methods)), low, high)
            panel.plot(value, range(len(methods)), "o")
            panel.set_yticks(range(len(methods)), [escape_unprintable(method) for method in methods])
            panel.set(
                ylim=(-0.6, len(methods) - 0.4),
                xlabel=f"Points: {'lower' if measure == 'site' else 'higher'} is better",
            )
            panel.set_title(MEASURES[measure], size=9)
    return file.getvalue()


@contextmanager
def _open_figure(width: float, height: float) -> Iterator[tuple[Figure, io.BytesIO]]:
    """Yield a figure, and a buffer that contains its SVG after the block exits."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text, not Matplotlib's
        figure, file = Figure((width, height), layout="constrained"), io.BytesIO()
        yield figure, file
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
