"""Shows the columns' standings side by side: the verdict, tables of figures, and charts of score against cost.

The report shows them as HTML, and the `batch` command prints the same figures as text.
"""

import shlex
from collections.abc import Sequence
from html import escape

from vlmdemo.chat.column import Column
from vlmdemo.core.units import format_bytes, format_money
from vlmdemo.evals.batches.reporting.agreement_verdict import format_agreement
from vlmdemo.evals.batches.reporting.conclusion import Evidence
from vlmdemo.evals.batches.reporting.document import ModelTerms, render_models
from vlmdemo.evals.batches.reporting.judge_summary import render_judge_summary
from vlmdemo.evals.batches.reporting.offers import list_offers, render_offer_commands, render_offers
from vlmdemo.evals.batches.reporting.redaction import has_host_in_name
from vlmdemo.evals.batches.reporting.significance import MIN_QUESTIONS
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.verdict import Verdict
from vlmdemo.evals.batches.reporting.votes_summary import render_votes_summary
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.evals.scoring.places import MAX_POINT_DISTANCE, MIN_IOU
from vlmdemo.views.chart import Axis, Point, Series, render_chart

# The attributes of a standing that the score is plotted against, with the title of each one's axis.
_COST_AXES = {
    "seconds": "Seconds an answer",
    "visual_tokens": "Visual tokens",
    "cost_per_thousand": "Dollars for 1,000 answers",
}
_MIN_COST_SPREAD = 1.1  # A chart is drawn only if the highest cost is this many times the lowest.


def format_figures(standing: Standing, metric: str | None, evidence: Evidence) -> dict[str, str]:
    """Return a column's score and costs as texts, by their labels. A text may be empty."""
    figures = {}
    score = standing.score
    if score:
        figures[_get_score_title(standing, metric)] = f"{score.mean:.0%} ({score.low:.0%}–{score.high:.0%})"
    if evidence.agreement:
        figures["Agreement"] = format_agreement(evidence.agreement, standing.spec)
    if standing.page_checks:
        figures["Lost numbers"] = f"{standing.lost_numbers:,}"
        figures["Invented numbers"] = f"{standing.invented_numbers:,}"
    if standing.table_score is not None:
        figures["Table score"] = f"{standing.table_score:.0%}"
    if standing.unsure:
        figures["Unsure"] = f"{standing.unsure:,} of {standing.cell_count:,}"
    if standing.character_error_rate is not None:
        figures["Character error rate"] = f"{standing.character_error_rate:.1%}"
    figures["Time an answer"] = "" if standing.seconds is None else f"{standing.seconds:.2f} s"
    figures["Visual tokens"] = _format_tokens(standing)
    if standing.cost_per_thousand is not None:
        figures["Cost of 1,000"] = format_money(standing.cost_per_thousand)
    figures["Memory"] = format_bytes(standing.weights_bytes) if standing.weights_bytes else ""
    figures["Failed"] = f"{standing.failed:,} of {standing.cell_count:,}"
    if standing.incomplete:
        figures["Incomplete"] = f"{standing.incomplete:,} of {standing.cell_count:,}"
    return figures


def _format_tokens(standing: Standing) -> str:
    """Return the visual tokens, with a server's own count of the prompt where those are unknown or estimated."""
    if standing.visual_tokens and not standing.are_tokens_estimated:
        return f"{standing.visual_tokens:,.0f}"
    parts = []
    if standing.visual_tokens:
        parts.append(f"{standing.visual_tokens:,.0f} by estimate")
    if standing.prompt_tokens:
        parts.append(f"{standing.prompt_tokens:,.0f} with the text")
    return ", ".join(parts)


def format_field_figures(standing: Standing) -> dict[str, str]:
    """Return how often each extracted field was right, as a text such as "75% (3 of 4)"."""
    return {
        name: f"{right_count / total_count:.0%} ({right_count:,} of {total_count:,})"
        for name, (right_count, total_count) in standing.fields.items()
    }


def render_summary(
    standings: Sequence[Standing],
    metric: str | None,
    evidence: Evidence,
    verdicts: Sequence[Verdict],
    models: Sequence[ModelTerms],
) -> str:
    """Return the HTML of the verdicts, the licences, the tables and the charts."""
    figures = [format_figures(standing, metric, evidence) for standing in standings]
    if not any(standing.failed for standing in standings):
        for row in figures:
            del row["Failed"]
    field_figures = [format_field_figures(standing) for standing in standings]
    scored = [standing for standing in standings if standing.score and standing.seconds]
    # A chart ranks the columns, which too few questions cannot do.
    plotted = [standing for standing in scored if len(standing.scores_by_question) >= MIN_QUESTIONS]
    charts = [_render_cost_chart(plotted, attribute, metric) for attribute in _COST_AXES]
    footnote = "Time and tokens are means. Loading is not timed, and a column pays for encoding a file once."
    if any(charts):
        footnote = f"The line joins the columns that nothing cheaper beats. {footnote}"
    if scored:
        footnote = f"Scores come with 95% intervals. {footnote}"
    if any(standing.expects_places for standing in standings):
        footnote += (
            f" Expected places are drawn in green. Two boxes match if their intersection is at least {MIN_IOU:.0%} of"
            f" their union. A point matches a box that it lies in, or a point within {MAX_POINT_DISTANCE:.0%} of the"
            " picture's diagonal."
        )
    offers = list_offers(standings, evidence)
    return (
        "".join(_render_verdict(verdict) for verdict in verdicts)
        + render_models(models)
        + (render_votes_summary(evidence.votes, standings) if evidence.votes else "")
        + render_judge_summary(evidence.judge)
        + render_offers(offers)
        + _render_table(standings, figures, corner_heading="Column", show_specs=True)
        + _render_table(standings, field_figures, corner_heading="Right, by field", show_specs=False)
        + f'<div class="charts">{"".join(charts)}</div>'
        + f'<p class="hint">{footnote}</p>'
        + render_offer_commands(offers)
    )


def find_pareto_frontier(points: Sequence[Point]) -> list[Point]:
    """Return those points, each a cost and a score, that score higher than every cheaper one."""
    cheapest_and_best_first = sorted(points, key=lambda point: (point[0], -point[1]))
    frontier = []
    best_score = None
    for cost, score in cheapest_and_best_first:
        if best_score is None or score > best_score:
            frontier.append((cost, score))
            best_score = score
    return frontier


def _get_score_title(standing: Standing, metric: str | None) -> str:
    if metric:
        return METRICS[metric].title
    return "Text score" if standing.is_conversion else "Correct"


def _render_verdict(verdict: Verdict) -> str:
    texts = {"advice": verdict.advice, "evidence": verdict.evidence, "hint": verdict.grading}
    html = ""
    for css_class, text in texts.items():
        html += "".join(f'<p class="{css_class}">{escape(paragraph)}</p>' for paragraph in text.splitlines())
    return f'<div class="verdict" role="status">{html}</div>'


def _render_table(
    standings: Sequence[Standing], figures: list[dict[str, str]], corner_heading: str, show_specs: bool
) -> str:
    """Return a table with a row of figures for each standing, or "" if there are no figures."""
    # The fullest row decides the order of the labels, so that one which others lack does not end up last.
    fullest_first = sorted(figures, key=len, reverse=True)
    labels = list(dict.fromkeys(label for row in fullest_first for label in row))
    labels = [label for label in labels if any(row.get(label) for row in figures)]
    if not labels:
        return ""
    head = "".join(f'<th scope="col">{escape(label)}</th>' for label in (corner_heading, *labels))
    body = ""
    for standing, row in zip(standings, figures, strict=True):
        heading = escape(standing.title)
        if show_specs and not has_host_in_name(Column.parse(standing.spec).model):  # Redacted, it would not run.
            heading += f"<code>--column {escape(shlex.quote(standing.spec))}</code>"
        cells = "".join(_render_figure(row.get(label, "")) for label in labels)
        body += f'<tr><th scope="row">{heading}</th>{cells}</tr>'
    table = f'<table class="standings"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scrolls">{table}</div>'


def _render_figure(text: str) -> str:
    """Return a table cell in which any part in brackets is set in small print."""
    html = text.replace(" (", "<small>").replace(")", "</small>")
    return f"<td>{html}</td>"


def _render_cost_chart(standings: Sequence[Standing], cost_attribute: str, metric: str | None) -> str:
    """Return a chart of score against one kind of cost, or "" if the columns do not differ in both."""
    series = []
    points = []
    for standing in standings:
        cost = getattr(standing, cost_attribute)
        score = standing.score
        if cost and score:
            point = (cost, 100 * score.mean)
            interval = (100 * score.low, 100 * score.high)
            series.append(Series(standing.title, line=(), marked=point, interval=interval))
            points.append(point)
    costs = [cost for cost, _ in points]
    scores = {round(score) for _, score in points}
    if len(scores) < 2 or max(costs) < _MIN_COST_SPREAD * min(costs):
        return ""
    cost_axis = Axis(_COST_AXES[cost_attribute])
    score_axis = Axis(_get_score_title(standings[0], metric), "%", maximum=100)
    return render_chart(series, cost_axis, score_axis, find_pareto_frontier(points))
