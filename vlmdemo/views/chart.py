"""Render a small chart as SVG. It needs no script, so it serves the page, a report and a file alike."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

Point = tuple[float, float]

# These are in SVG units. The plot is the area between the axes, and the legend is added below `_HEIGHT`.
_WIDTH = 480
_HEIGHT = 250
_PLOT_LEFT = 52
_PLOT_RIGHT = 466
_PLOT_TOP = 12
_PLOT_BOTTOM = 208
_LEGEND_COLUMN_WIDTH = 210
_LEGEND_ROW_HEIGHT = 19
_LEGEND_MARKER_SIZE = 6

_LONG_NAME_CHARS = 32  # A name this long does not fit in one of two legend columns.
_MAX_TICK_INTERVALS = 5  # This limit is for a linear axis.
_LINEAR_HEADROOM = 1.1  # An axis reaches past its values by these factors.
_LOG_HEADROOM = 1.3
_WIDE_RANGE_DECADES = 2.2  # A logarithmic axis that spans this much has ticks only at the powers of ten.

# These show on both light and dark backgrounds. The first five are Okabe and Ito's.
_COLOURS = ("#e69f00", "#2d9bdb", "#009e73", "#cc79a7", "#d55e00", "#7f8794", "#8f6be8", "#8fae1b")
# Each series also has a marker of its own, so that colour is not all that tells it apart.
# After eight series the markers are hollow, which makes sixteen: as many as there can be columns.
_MARKER_PATHS = (
    "M-1 0a1 1 0 0 0 2 0a1 1 0 0 0-2 0",  # circle
    "M-.9-.9H.9V.9H-.9z",  # square
    "M0-1.2L1.15.9H-1.15z",  # triangle, pointing up
    "M0-1.25L1.25 0L0 1.25L-1.25 0z",  # diamond
    "M0 1.2L1.15-.9H-1.15z",  # triangle, pointing down
    "M-.45-1.2h.9v.75h.75v.9H.45v.75h-.9V.45h-.75v-.9h.75z",  # plus
    "M0-1.4L.41-.57L1.33-.43L.67.22L.82 1.13L0 .7L-.82 1.13L-.67.22L-1.33-.43L-.41-.57z",  # star
    "M-1-1H1L.25 0L1 1H-1L-.25 0z",  # hourglass
)


class Axis(NamedTuple):
    """The title and range of an axis. A linear axis starts at 0."""

    title: str
    unit: str = ""
    log: bool = False
    maximum: float | None = None  # Where a linear axis ends. By default, it ends just past the largest value.


class Series(NamedTuple):
    """One entry in the legend: a marker, with an optional line and error bar."""

    name: str
    # It is drawn as steps, since a budget between two points buys only the lower one.
    # So each y holds until the next point's x.
    line: Sequence[Point]
    marked: Point  # Where the marker goes.
    interval: tuple[float, float] | None = None  # The lowest and highest y of the error bar through the marker.
    is_sampled: bool = False  # Whether the line has only some of the points that there are. It is then dotted.


class _Scale:
    """Maps the values along one axis to SVG coordinates from `start` to `end`, and chooses that axis's ticks."""

    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self.axis = axis
        self._start = start
        self._end = end
        # On a logarithmic axis, `_low` and `_high` are exponents of ten.
        if axis.log:
            self._low = math.log10(min(values) / _LOG_HEADROOM)
            self._high = math.log10(max(values) * _LOG_HEADROOM)
            self.ticks = _choose_log_ticks(self._low, self._high)
        else:
            self._low = 0
            self._high = _choose_linear_maximum(axis, values)
            self.ticks = _choose_linear_ticks(self._high)

    def locate(self, value: float) -> float:
        """Return the SVG coordinate of a value."""
        if self.axis.log:
            value = math.log10(value)
        share = (value - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def format(self, value: float) -> str:
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return number + self.axis.unit


def render_chart(all_series: Sequence[Series], x_axis: Axis, y_axis: Axis, frontier: Sequence[Point] = ()) -> str:
    """Return the chart as an `<svg>` element. `frontier` is the Pareto frontier, which is drawn as dashed steps."""
    points = [point for series in all_series for point in (*series.line, series.marked)]
    x_scale = _Scale(x_axis, [x for x, _ in points], _PLOT_LEFT, _PLOT_RIGHT)
    y_scale = _Scale(y_axis, [y for _, y in points], _PLOT_BOTTOM, _PLOT_TOP)

    elements = _render_axes(x_scale, y_scale)
    if frontier:
        path = f"{_trace_steps(frontier, x_scale, y_scale)}H{_PLOT_RIGHT}"
        elements.append(f'<path class="frontier" d="{path}" fill="none" stroke="currentColor" stroke-dasharray="4 3"/>')

    has_long_name = any(len(series.name) >= _LONG_NAME_CHARS for series in all_series)
    legend_columns = 1 if has_long_name else 2
    markers = []  # They go last, so that no line covers one.
    for index, series in enumerate(all_series):
        x, y = series.marked
        tooltip = f"{series.name}: {x_scale.format(x)}, {y_scale.format(y)}"
        elements.append(_render_line(index, series, x_scale, y_scale))
        elements.append(_render_legend_entry(index, series.name, tooltip, legend_columns))
        marker_size = max(8.5 - index, 5.5)  # Each is smaller than the last, so that one under another still shows.
        markers.append(_render_marker(index, x_scale.locate(x), y_scale.locate(y), tooltip, marker_size))

    legend_rows = math.ceil(len(all_series) / legend_columns)
    height = _HEIGHT + 6 + _LEGEND_ROW_HEIGHT * legend_rows
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(y_axis.title)} against {escape(x_axis.title.lower())}" font-family="sans-serif" '
        f'font-size="12" fill="currentColor">{"".join(elements + markers)}</svg>'
    )


def _choose_log_ticks(low_exponent: float, high_exponent: float) -> list[float]:
    multiples = (1, 2, 5) if high_exponent - low_exponent < _WIDE_RANGE_DECADES else (1,)
    ticks = []
    for exponent in range(math.floor(low_exponent), math.ceil(high_exponent)):
        for multiple in multiples:
            tick = multiple * 10.0**exponent
            if low_exponent <= math.log10(tick) <= high_exponent:
                ticks.append(tick)
    return ticks


def _choose_linear_maximum(axis: Axis, values: Sequence[float]) -> float:
    if axis.maximum:
        return axis.maximum
    if max(values) == 0:
        return 1  # An axis cannot end where it starts.
    return _LINEAR_HEADROOM * max(values)


def _choose_linear_ticks(maximum: float) -> list[float]:
    """Return ticks from 0, at the smallest round step that does not make too many."""
    power_of_ten = 10.0 ** math.floor(math.log10(maximum / _MAX_TICK_INTERVALS))
    round_steps = [multiple * power_of_ten for multiple in (1, 2, 5, 10)]
    step = next(step for step in round_steps if maximum / step <= _MAX_TICK_INTERVALS)
    return [index * step for index in range(int(maximum / step) + 1)]


def _render_axes(x_scale: _Scale, y_scale: _Scale) -> list[str]:
    """Return the grid lines, the labels of the ticks and the titles of both axes."""
    grid_lines = [f"M{x_scale.locate(tick)} {_PLOT_TOP}V{_PLOT_BOTTOM}" for tick in x_scale.ticks]
    grid_lines += [f"M{_PLOT_LEFT} {y_scale.locate(tick)}H{_PLOT_RIGHT}" for tick in y_scale.ticks]
    elements = [f'<path d="{"".join(grid_lines)}" stroke="currentColor" opacity=".14"/>']
    for tick in x_scale.ticks:
        elements.append(_render_text(x_scale.locate(tick), _PLOT_BOTTOM + 16, x_scale.format(tick), "middle"))
    for tick in y_scale.ticks:
        elements.append(_render_text(_PLOT_LEFT - 6, y_scale.locate(tick) + 4, y_scale.format(tick), "end"))
    x_title = _render_text((_PLOT_LEFT + _PLOT_RIGHT) / 2, _PLOT_BOTTOM + 34, x_scale.axis.title, "middle")
    y_title = _render_text(-(_PLOT_TOP + _PLOT_BOTTOM) / 2, 11, y_scale.axis.title, "middle")
    return [*elements, x_title, f'<g transform="rotate(-90)">{y_title}</g>']


def _render_line(index: int, series: Series, x_scale: _Scale, y_scale: _Scale) -> str:
    """Return a series' steps and its error bar as one path."""
    path = _trace_steps(series.line, x_scale, y_scale)
    if series.interval:
        x, _ = series.marked
        low, high = series.interval
        path += f"M{x_scale.locate(x)} {y_scale.locate(low)}V{y_scale.locate(high)}"
    # Each line is thinner than the last, so that one under another still shows.
    width = max(4 - 0.8 * index, 1.5) if series.line else 2
    dots = ' stroke-dasharray="2 3"' if series.is_sampled else ""
    return f'<path d="{path}" fill="none" stroke="{_pick_series_colour(index)}" stroke-width="{width}"{dots}/>'


def _trace_steps(points: Sequence[Point], x_scale: _Scale, y_scale: _Scale) -> str:
    """Return the path commands that go through the points, each time first across and then up or down."""
    commands: list[str] = []
    for x, y in points:
        if commands:
            commands.append(f"H{x_scale.locate(x)}V{y_scale.locate(y)}")
        else:
            commands.append(f"M{x_scale.locate(x)} {y_scale.locate(y)}")
    return "".join(commands)


def _render_legend_entry(index: int, name: str, tooltip: str, columns: int) -> str:
    row, column = divmod(index, columns)
    x = _PLOT_LEFT + _LEGEND_COLUMN_WIDTH * column
    y = _HEIGHT + 12 + _LEGEND_ROW_HEIGHT * row
    return _render_marker(index, x, y, tooltip, _LEGEND_MARKER_SIZE) + _render_text(x + 13, y + 4, name, "start")


def _render_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_marker(index: int, x: float, y: float, tooltip: str, size: float) -> str:
    path = _MARKER_PATHS[index % len(_MARKER_PATHS)]
    colour = _pick_series_colour(index)
    if index < len(_MARKER_PATHS):
        paint = f'stroke="currentColor" stroke-width=".15" fill="{colour}"'
    else:
        paint = f'stroke="{colour}" stroke-width=".3" fill="transparent"'  # With no fill, only its rim has a tooltip.
    return (
        f'<path d="{path}" transform="translate({x} {y}) scale({size})" {paint}><title>{escape(tooltip)}</title></path>'
    )


def _pick_series_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
