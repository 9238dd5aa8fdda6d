"""A batch's columns against each other, as HTML: the verdict, tables, and score against time and tokens."""

import shlex
from collections.abc import Sequence
from html import escape

from vlmdemo.core.units import show_bytes, show_money
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.verdict import build_verdict
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.views.chart import Axis, Point, Series, render_chart


def figures(each: Standing, metric: str | None) -> dict[str, str]:
    """The deciding score with its interval, then the costs."""
    answered = each.seconds is not None
    return _score(each, metric) | {
        **({} if each.error_rate is None else {"Character error rate": f"{each.error_rate:.1%}"}),
        "Time an answer": f"{each.seconds:.2f} s" if answered else "",
        "Visual tokens": f"{each.visual_tokens:,.0f}" if each.visual_tokens else "",
        **({} if each.cost is None else {"Cost of 1,000": show_money(each.cost)}),
        "Memory": show_bytes(each.weights_bytes) if each.weights_bytes else "",
        "Failed": f"{each.failed:,} of {each.cells:,}",
        **({"Incomplete": f"{each.incomplete:,} of {each.cells:,}"} if each.incomplete else {}),
    }


def field_figures(each: Standing) -> dict[str, str]:
    return {name: f"{right / count:.0%} ({right:,} of {count:,})" for name, (right, count) in each.fields.items()}


def standings_html(standings: Sequence[Standing], metric: str | None) -> str:
    scored = [each for each in standings if each.score and each.seconds]
    note = "Scores come with 95% intervals. The line joins the columns that nothing cheaper beats. " if scored else ""
    note += "Time and tokens are means. Loading is not timed, and a column pays for encoding a file once."
    costs = {"seconds": "Seconds an answer", "visual_tokens": "Visual tokens", "cost": "Dollars for 1,000 answers"}
    charts = "".join(
        _chart(having, cost, title, metric)
        for cost, title in costs.items()
        if (having := [each for each in scored if getattr(each, cost)])
    )
    return (
        f'<p class="verdict" role="status">{escape(build_verdict(standings))}</p>'
        + _table(standings, [figures(each, metric) for each in standings], specs=True)
        + _table(standings, list(map(field_figures, standings)), "Right, by field")
        + f'<div class="charts">{charts}</div>'
        + f'<p class="hint">{note}</p>'
    )


def _title(metric: str | None) -> str:
    return METRICS[metric][0] if metric else "Correct"


def _score(each: Standing, metric: str | None) -> dict[str, str]:
    score = each.score
    return {_title(metric): f"{score.mean:.0%} ({score.low:.0%}–{score.high:.0%})"} if score else {}


def _table(
    standings: Sequence[Standing], rows: list[dict[str, str]], corner: str = "Column", specs: bool = False
) -> str:
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in (corner, *names))
    body = "".join(
        f'<tr><th scope="row">{escape(each.title)}'
        + (f"<code>--column {escape(shlex.quote(each.spec))}</code></th>" if specs else "</th>")
        + "".join(f"<td>{row.get(name, '').replace(' (', '<small>').replace(')', '</small>')}</td>" for name in names)
        + "</tr>"
        for each, row in zip(standings, rows, strict=True)
    )
    table = f'<table class="standings"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scrolls">{table}</div>' if names else ""


def frontier(points: Sequence[Point]) -> list[Point]:
    """Of costs and scores, those that score higher than all that are cheaper."""
    found: list[Point] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not found or score > found[-1][1]:
            found.append((cost, score))
    return found


def _chart(standings: Sequence[Standing], cost: str, title: str, metric: str | None) -> str:
    series = [
        Series(each.title, (), (getattr(each, cost), 100 * mean), (100 * low, 100 * high))
        for each in standings
        if each.score
        for mean, low, high in [each.score]
    ]
    return render_chart(
        series, Axis(title), Axis(_title(metric), "%", maximum=100), frontier([each.marked for each in series])
    )
