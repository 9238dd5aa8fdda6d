"""Shows the ranking that a person's votes give, as a part of the report's summary."""

from collections.abc import Sequence
from html import escape

from vlmdemo.evals.batches.preferences.ranking import RankedColumn
from vlmdemo.evals.batches.preferences.voting import VotingState
from vlmdemo.evals.batches.reporting.standings import Standing

_HEADINGS = ("Column", "Rating", "95% interval", "Won", "Lost", "Tie", "Both bad")
_FOOTNOTE = "Ratings are on the Elo scale, around 1000. A winner must beat each other column, head to head."
# The report's style shows the button inside the page, and the folded command in a file that is opened on its own.
_HOW_TO_VOTE = (
    '<p><button type="button" data-offer="vote" hidden>Go on voting</button></p>'
    '<details class="without-page"><summary>How to add votes</summary><p class="hint">Run '
    "<code>vlmdemo open DIR</code> on the batch's folder, or open the batch in the Batch tab.</p></details>"
)


def render_votes_summary(state: VotingState, standings: Sequence[Standing]) -> str:
    """Return the HTML of the ranking and what it means, or "" if nobody has voted."""
    if not state.vote_count and not state.outdated_count:
        return ""
    html = f"<h2>Blind votes</h2><p>{escape(state.message)}</p>"
    if state.vote_count:
        titles = {standing.spec: standing.title for standing in standings}
        html += _render_table(state.ranking.rows, titles) + f'<p class="hint">{_FOOTNOTE}</p>'
    if state.next_pairs:
        html += _HOW_TO_VOTE
    return f'<section class="votes">{html}</section>'


def _render_table(rows: Sequence[RankedColumn], titles: dict[str, str]) -> str:
    bounds = [bound for row in rows if row.games for bound in row.interval]
    head = "".join(f'<th scope="col">{heading}</th>' for heading in _HEADINGS)
    body = ""
    for row in sorted(rows, key=lambda row: not row.games):
        body += f'<tr><th scope="row">{escape(titles.get(row.spec, row.spec))}</th>'
        if row.games:
            body += f"<td>{row.rating:.0f}<small>± {row.margin:.0f}</small></td>"
            body += f'<td class="interval">{_draw_interval(row, min(bounds), max(bounds))}</td>'
            body += "".join(f"<td>{count:,}</td>" for count in (row.wins, row.losses, row.ties, row.both_bad))
        else:
            body += f'<td class="hint" colspan="{len(_HEADINGS) - 1}">No votes yet</td>'
        body += "</tr>"
    table = f'<table class="standings"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scrolls">{table}</div>'


def _draw_interval(row: RankedColumn, lowest: float, highest: float) -> str:
    """Return a line for the interval with a dot for the rating, on a scale that all the rows share."""
    low, high = row.interval
    start, dot, end = (f"{(value - lowest) / (highest - lowest):.1%}" for value in (low, row.rating, high))
    return (
        f'<svg role="img" aria-label="{low:.0f} to {high:.0f}">'
        f'<line x1="{start}" x2="{end}" y1="6" y2="6"/><circle cx="{dot}" cy="6" r="3"/></svg>'
    )
