"""The benchmark's plot: a step's error against its length, on logarithmic axes, as SVG."""

import math
from collections.abc import Mapping
from html import escape

_WIDTH, _HEIGHT = 760, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 730, 84, 326
_SECONDS, _ERRORS = (0.1, 1, 10, 100), (0.0001, 0.001, 0.01, 0.1, 1)
_COLOURS = "#0072b2", "#0072b2", "#d55e00", "#d55e00"
_DASHES = "none", "6 4", "none", "6 4"


def _scale(value: float, ticks: tuple[float, ...], start: float, end: float) -> float:
    value = min(max(value, ticks[0]), ticks[-1])
    return round(start + (end - start) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0]), 1)


def _x(seconds: float) -> float:
    return _scale(seconds, _SECONDS, _LEFT, _RIGHT)


def _y(error: float) -> float:
    return _scale(error, _ERRORS, _BOTTOM, _TOP)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'


def svg(title: str, series: Mapping[str, Mapping[float, float]]) -> str:
    """Each series maps seconds to a relative error. Errors beyond the axis are drawn at its ends."""
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>', _text(20, 28, title, 'font-size="15"')]
    for seconds in _SECONDS:
        parts.append(f'<path d="M{_x(seconds)} {_TOP}V{_BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(_text(_x(seconds), _BOTTOM + 20, f"{seconds:g} s", 'text-anchor="middle"'))
    for error in _ERRORS:
        bound = {_ERRORS[0]: "≤ ", _ERRORS[-1]: "≥ "}.get(error, "")
        parts.append(f'<path d="M{_LEFT} {_y(error)}H{_RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(_LEFT - 10, _y(error) + 4, f"{bound}{100 * error:g}%", 'text-anchor="end"'))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 12, "Length of the step", 'text-anchor="middle"'))
    legend: float = _LEFT
    for (name, errors), colour, dashes in zip(series.items(), _COLOURS, _DASHES, strict=True):
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = [(_x(seconds), _y(error)) for seconds, error in errors.items()]
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {pen}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in points]
        parts += [f'<path d="M{legend} 56h26" {pen}/>', _text(legend + 33, 60, name)]
        legend += 55 + 6.5 * len(name)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="13" fill="#222">', *parts, "</svg>\n"])
