"""A small chart as SVG. It needs no script, so it serves the page, a report and a file alike."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 250, 52, 466, 12, 208
# Okabe and Ito's colours that show on both light and dark. Each series has a shape of its own too.
_COLOURS = ("#e69f00", "#2d9bdb", "#009e73", "#cc79a7", "#d55e00", "#7f8794")
_SHAPES = (
    "M-1 0a1 1 0 0 0 2 0a1 1 0 0 0-2 0",
    "M-.9-.9H.9V.9H-.9z",
    "M0-1.2L1.15.9H-1.15z",
    "M0-1.25L1.25 0L0 1.25L-1.25 0z",
    "M0 1.2L1.15-.9H-1.15z",
)


class Axis(NamedTuple):
    title: str
    unit: str = ""
    log: bool = False
    maximum: float | None = None  # a linear axis starts at 0


class Series(NamedTuple):
    name: str
    line: Sequence[Point]  # drawn as steps: what a budget between two points buys is the lower one
    marked: Point
    interval: tuple[float, float] | None = None  # around the marked point's height


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self.axis, self._start, self._end = axis, start, end
        if axis.log:
            self._low, self._high = math.log10(min(values) / 1.3), math.log10(max(values) * 1.3)
            steps = (1, 2, 5) if self._high - self._low < 2.2 else (1,)
            powers = range(math.floor(self._low), math.ceil(self._high))
            ticks = (step * 10.0**power for power in powers for step in steps)
            self.ticks = [tick for tick in ticks if self._low <= math.log10(tick) <= self._high]
            return
        most = axis.maximum or 1.1 * max(values) or 1
        power = 10.0 ** math.floor(math.log10(most / 5))
        step = next(step * power for step in (1, 2, 5, 10) if most / (step * power) <= 5)
        self._low, self._high, self.ticks = 0, most, [at * step for at in range(int(most / step) + 1)]

    def __call__(self, value: float) -> float:
        share = ((math.log10(value) if self.axis.log else value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def show(self, value: float) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") + self.axis.unit


def render_chart(series: Sequence[Series], across: Axis, up: Axis, frontier: Sequence[Point] = ()) -> str:
    xs, ys = zip(*(point for each in series for point in (*each.line, each.marked)), strict=True)
    x, y = _Scale(across, xs, _LEFT, _RIGHT), _Scale(up, ys, _BOTTOM, _TOP)
    rules = [f"M{x(tick)} {_TOP}V{_BOTTOM}" for tick in x.ticks] + [f"M{_LEFT} {y(tick)}H{_RIGHT}" for tick in y.ticks]
    parts = [f'<path d="{"".join(rules)}" stroke="currentColor" opacity=".14"/>']
    parts += [_text(x(tick), _BOTTOM + 16, x.show(tick), "middle") for tick in x.ticks]
    parts += [_text(_LEFT - 6, y(tick) + 4, y.show(tick), "end") for tick in y.ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, across.title, "middle"))
    parts.append(f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 11, up.title, "middle")}</g>')
    if frontier:
        line = f"{_steps(frontier, x, y)}H{_RIGHT}"
        parts.append(f'<path class="frontier" d="{line}" fill="none" stroke="currentColor" stroke-dasharray="4 3"/>')
    columns, marks = 2 if max(len(each.name) for each in series) < 32 else 1, []
    for at, each in enumerate(series):
        steps = _steps(each.line, x, y)
        width = max(4 - 0.8 * at, 1.5) if each.line else 2  # so that a line under another still shows
        if each.interval:
            steps += f"M{x(each.marked[0])} {y(each.interval[0])}V{y(each.interval[1])}"
        parts.append(f'<path d="{steps}" fill="none" stroke="{_COLOURS[at % len(_COLOURS)]}" stroke-width="{width}"/>')
        hint = f"{each.name}: {x.show(each.marked[0])}, {y.show(each.marked[1])}"
        marks.append(_marker(at, x(each.marked[0]), y(each.marked[1]), hint, max(8.5 - at, 5.5)))
        left, top = _LEFT + 210 * (at % columns), _HEIGHT + 12 + 19 * (at // columns)
        parts += [_marker(at, left, top, hint), _text(left + 13, top + 4, each.name, "start")]
    height = _HEIGHT + 6 + 19 * math.ceil(len(series) / columns)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(up.title)} against {escape(across.title.lower())}" font-family="sans-serif" '
        f'font-size="12" fill="currentColor">{"".join(parts + marks)}</svg>'
    )


def _steps(line: Sequence[Point], x: _Scale, y: _Scale) -> str:
    return "".join(f"H{x(a)}V{y(b)}" if step else f"M{x(a)} {y(b)}" for step, (a, b) in enumerate(line))


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _marker(at: int, x: float, y: float, hint: str, size: float = 6) -> str:
    return (
        f'<path d="{_SHAPES[at % len(_SHAPES)]}" transform="translate({x} {y}) scale({size})" stroke="currentColor" '
        f'stroke-width=".15" fill="{_COLOURS[at % len(_COLOURS)]}"><title>{escape(hint)}</title></path>'
    )
