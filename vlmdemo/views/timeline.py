"""Draw a search as a timeline of its clip: what has been checked, the probability of yes, and the moments found."""

from vlmdemo.engine.answer import Scan

# The drawing's own units. The style sheet stretches it to the room that there is.
_WIDTH = 1000
_HEIGHT = 100
_PADDING = 6  # Keeps the curve's line whole at a probability of 0 or 1.


def render_timeline(scan: Scan, duration_s: float) -> str:
    """Return the HTML of a timeline whose width stands for the whole clip, even if only a span was searched."""

    def find_x(time_s: float) -> float:
        return _WIDTH * time_s / duration_s

    def render_band(css_class: str, start_s: float, end_s: float) -> str:
        width = find_x(end_s) - find_x(start_s)
        return f'<rect class="{css_class}" x="{find_x(start_s):.1f}" width="{width:.1f}" height="{_HEIGHT}"></rect>'

    points = [f"{find_x(time_s):.1f},{_find_y(probability):.0f}" for time_s, probability in sorted(scan.checks)]
    if len(points) == 1:
        points *= 2  # A line of no length is drawn as a dot.
    shapes = [
        render_band("checked", scan.span[0], find_checked_end(scan)),
        f'<polyline class="curve" points="{" ".join(points)}"></polyline>',
        *(render_band("found", start_s, end_s) for start_s, end_s in scan.moments),
    ]
    return (
        '<div class="timeline"><small aria-hidden="true">yes</small><small aria-hidden="true">no</small>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img">'
        f"<title>The probability of yes, from the clip’s start to its end</title>{''.join(shapes)}</svg></div>"
    )


def find_checked_end(scan: Scan) -> float:
    """Return the time that a search has got to, in seconds."""
    start_s, end_s = scan.span
    if scan.is_complete:
        return end_s
    return max((time_s for time_s, _probability in scan.checks), default=start_s)


def _find_y(probability: float) -> float:
    return _PADDING + (1 - probability) * (_HEIGHT - 2 * _PADDING)
