"""The ratings from this server's blind votes."""

from html import escape

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.arena.ratings import Rating, compute_ratings
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.widgets import render_problem

_FEWEST_VOTES = 10  # for a rank
_HEADS = "Rank", "Model and settings", "Rating", "95% interval", "Votes", "Won", "Tied", "All bad"


def leaderboard(votes: VoteStore) -> str:
    try:
        every = votes.read_all()
    except UserError as error:
        return render_problem(error)
    if not (found := compute_ratings(every)):
        return '<p class="hint">No votes yet. Switch on Blind, ask something, and vote.</p>'
    low, high = min(each.rating - each.margin for each in found), max(each.rating + each.margin for each in found)
    head = "".join(f'<th scope="col">{name}</th>' for name in _HEADS)
    rows = "".join(_row(each, low, high - low or 1) for each in found)
    link = make_download_url("votes.jsonl", "application/jsonl", lambda file: file.write(votes.to_jsonl().encode()), "")
    return (
        f'<div class="card"><div class="scrolls"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>'
        f'</div><p class="hint">Bradley-Terry ratings from {plural(len(every), "vote")}. A lead of 100 means winning '
        f"64% of the time. A rank needs {_FEWEST_VOTES} votes, and is shared until the difference is clear. "
        f'<a href="{link}" download>Download the votes</a></p></div>'
    )


def _row(each: Rating, low: float, span: float) -> str:
    left, width = (each.rating - each.margin - low) / span, 2 * each.margin / span
    bar = f'<span class="interval"><i style="margin-left:{left:.1%};width:{width:.1%}"></i></span>'
    cells = (
        f"{each.rating:.0f}",
        f"{bar} ± {each.margin:.0f}",
        *(f"{count:,}" for count in (each.votes, each.wins, each.ties, each.all_bad)),
    )
    rank = each.rank if each.votes >= _FEWEST_VOTES else "<small>too few votes</small>"
    rest = "".join(f"<td>{cell}</td>" for cell in cells)
    return f'<tr><td>{rank}</td><th scope="row">{escape(each.name)}</th>{rest}</tr>'
