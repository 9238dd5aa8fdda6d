"""A batch's columns against each other, as HTML: the verdict, a table, and score against time and tokens."""

import shlex
from collections.abc import Sequence
from html import escape

from vlmdemo.batches.scores import METRICS, Standing, verdict
from vlmdemo.units import show_bytes
from vlmdemo.views.chart import Axis, Series, chart


def figures(each: Standing) -> dict[str, str]:
    """The scores with their intervals, then the costs."""
    scores = {METRICS[name]: f"{mean:.0%} ({low:.0%}–{high:.0%})" for name, (mean, low, high) in each.scores.items()}
    answered = each.seconds is not None
    return scores | {
        "Time an answer": f"{each.seconds:.2f} s" if answered else "",
        "Visual tokens": f"{each.visual_tokens:,.0f}" if answered else "",
        "Memory": show_bytes(each.weights_bytes) if each.weights_bytes else "",
        "Failed": f"{each.failed:,} of {each.cells:,}",
    }


def standings_html(standings: Sequence[Standing]) -> str:
    rows = [figures(each) for each in standings]
    names = max(map(list, rows), key=len)
    head = "".join(f'<th scope="col">{name}</th>' for name in ("Column", *names))
    body = "".join(
        f'<tr><th scope="row">{escape(each.title)}<code>--column {escape(shlex.quote(each.spec))}</code></th>'
        + "".join(f"<td>{row.get(name, '').replace(' (', '<small>').replace(')', '</small>')}</td>" for name in names)
        + "</tr>"
        for each, row in zip(standings, rows, strict=True)
    )
    scored = [each for each in standings if each.scores and each.seconds and each.visual_tokens]
    note = "Scores come with 95% intervals, and a failed cell scores 0. " if scored else ""
    note += "Time and tokens are means. Loading is not timed, and a column pays for encoding a file once."
    charts = (
        (_chart(scored, "seconds", "Seconds an answer") + _chart(scored, "visual_tokens", "Visual tokens"))
        if scored
        else ""
    )
    return (
        f'<p class="verdict">{escape(verdict(standings))}</p><div class="scrolls"><table class="standings"><thead><tr>'
        f'{head}</tr></thead><tbody>{body}</tbody></table></div><p class="hint">{note}</p>'
        f'<div class="charts">{charts}</div>'
    )


def _chart(standings: Sequence[Standing], cost: str, title: str) -> str:
    series = [
        Series(each.title, (), (getattr(each, cost), 100 * mean), (100 * low, 100 * high))
        for each in standings
        for mean, low, high in [each.scores["contains"]]
    ]
    return chart(series, Axis(title), Axis("Contains what was expected", "%", most=100))
