"""Draw line charts as inline SVG, which needs no script to show."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#333333"]
_MOST_POINTS = 400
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
    figure = Figure((4.6, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="step", frame_on=False)
    axes.update_datalim([(0, 0), (4, is_share)])
    for curve in (curve for curve in curves if curve.points):
        steps, values = zip(*curve.points, strict=True)
        if curve.is_area:
            axes.fill(steps, values, curve.colour, alpha=0.13)
        else:
            axes.plot(
                steps, values, "--" if curve.is_dashed else ".-" if len(steps) <= _MOST_DOTS else "-", c=curve.colour
            )
    axes.grid(axis="y", color="#dde")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    if is_share:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
