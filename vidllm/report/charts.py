"""Draw charts as inline SVG, which needs no script to show."""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from tqdm import tqdm

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#333333"]
_MOST_POINTS = 400
_MOST_TIMES = 1500
_MOST_DOTS = 40

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    """A run's values over its steps."""

    colour: str
    points: Points
    is_dashed: bool = False
    is_area: bool = False
    """Whether the points are the outline of a shaded band."""


def thinned(points: Iterable[tuple[float, float | None]]) -> Points:
    """Return the finite points. Of a long run, return the means of neighbours."""
    finite = np.array([(x, y) for x, y in points if y is not None and math.isfinite(y)])
    return (
        [tuple(neighbours.mean(0)) for neighbours in np.array_split(finite, min(len(finite), _MOST_POINTS))]
        if len(finite)
        else []
    )


def chart(curves: Sequence[Curve], is_share: bool = False) -> str:
    """Return the drawing, or nothing if there are no points. A share is drawn from 0 to 100%."""
    if not any(curve.points for curve in curves):
        return ""
    axes = new_axes(xlabel="step")
    axes.update_datalim([(0, 0), (4, is_share)])
    for curve in (curve for curve in curves if curve.points):
        steps, values = zip(*curve.points, strict=True)
        if curve.is_area:
            axes.fill(steps, values, curve.colour, alpha=0.13)
        else:
            axes.plot(
                steps, values, "--" if curve.is_dashed else ".-" if len(steps) <= _MOST_DOTS else "-", c=curve.colour
            )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    if is_share:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return as_svg(axes)


def timeline_chart(
    points: Sequence[tuple[float, float | None]], events: Points, seconds: tuple[float, float], threshold: float
) -> str:
    """Draw probabilities over a video's time, with its events shaded. Of many, it draws the highest of neighbours."""
    values = np.array(points, float)
    parts = np.array_split(values, min(len(values), _MOST_TIMES))
    axes = new_axes(1.7, 12, xlim=seconds, ylim=(-0.03, 1.03))
    axes.broken_barh([(start, end - start) for start, end in events], (0, 1), color=COLOURS[1], alpha=0.25)
    highest = [np.fmax.reduce(part[:, 1]) for part in parts]
    axes.plot([part[:, 0].mean() for part in parts], highest, ".-" if len(parts) <= _MOST_DOTS else "-", c=COLOURS[0])
    axes.axhline(threshold, ls="--", c="#999")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(10, steps=[1, 1.2, 3, 6, 10], integer=True))
    is_short = seconds[1] - seconds[0] < 3  # Its ticks may be parts of a second.
    axes.xaxis.set_major_formatter(lambda time, _: f"{time:g} s" if is_short else tqdm.format_interval(time))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return as_svg(axes)


def new_axes(height: float = 2.8, width: float = 4.6, **options: Any) -> Axes:
    """Return the axes of an empty figure of so many inches."""
    axes = Figure((width, height), layout="constrained").add_subplot(frame_on=False, axisbelow=True, **options)
    axes.grid(axis="y", color="#dde")
    return axes


def as_svg(axes: Axes) -> str:
    """Return the drawing. Its text stays text, which the browser sets in its own fonts."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
