"""Draw line charts as inline SVG, which needs no script to show."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#333333"]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 380, 230, 48, 16, 10, 36
_MOST_POINTS, _MOST_DOTS = 400, 40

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
    return [tuple(own.mean(0)) for own in np.array_split(finite, min(len(finite), _MOST_POINTS))] if len(finite) else []


def chart(title: str, curves: Sequence[Curve], is_share: bool = False) -> str:
    """Return a figure, or nothing if there are no points. A share is drawn from 0 to 100%."""
    if not (points := [point for curve in curves for point in curve.points]):
        return ""
    steps, values = zip(*points, strict=True)
    across = _ticks(0, max(*steps, 4))
    up = _ticks(0, 1) if is_share else _ticks(min(*values, 0), max(*values, 0))

    def x(step: float) -> float:
        return round(_LEFT + step / across[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (up[-1] - value) / (up[-1] - up[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<text x="{x(across[-1] / 2)}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>']
    parts += [f'<text x="{x(own)}" y="{y(up[0]) + 16}" text-anchor="middle">{own:,.0f}</text>' for own in across]
    for own in up:
        label = f"{own:.0%}" if is_share else f"{own:.3g}"
        parts.append(f'<path d="M{_LEFT} {y(own)}H{x(across[-1])}" stroke="#dde"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(own) + 4}" text-anchor="end">{label}</text>')
    for curve in curves:
        outline = " ".join(f"{x(step)},{y(value)}" for step, value in curve.points)
        if curve.is_area:
            parts.append(f'<polygon points="{outline}" fill="{curve.colour}" opacity=".13"/>')
            continue
        dashes = ' stroke-dasharray="5 4"' * curve.is_dashed
        parts.append(f'<polyline points="{outline}" fill="none" stroke="{curve.colour}" stroke-width="1.6"{dashes}/>')
        if len(curve.points) <= _MOST_DOTS and not curve.is_dashed:
            parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{curve.colour}"/>' for s, v in curve.points]
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}</figure>"


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose a range."""
    span = high - low or 1
    size = next(own for n in (1, 2, 5, 10) if (own := n * 10 ** math.floor(math.log10(span / 5))) >= span / 5)
    first = math.floor(low / size)
    return [n * size for n in range(first, max(math.ceil(high / size), first + 1) + 1)]
