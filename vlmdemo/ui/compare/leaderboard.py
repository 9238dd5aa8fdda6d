"""The leaderboard, as HTML: the ratings that follow from this server's blind votes."""

from html import escape
from typing import IO

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.arena.ratings import Rating, compute_ratings
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.widgets import render_problem

_MIN_VOTES_FOR_RANK = 10
_HEADINGS = ("Rank", "Model and settings", "Rating", "95% interval", "Votes", "Won", "Tied", "All bad")


def render_leaderboard(vote_store: VoteStore) -> str:
    """Return the table of ratings, with a link to download the votes."""
    try:
        votes = vote_store.read_all()
    except UserError as error:
        return render_problem(error)
    ratings = compute_ratings(votes)
    if not ratings:
        return '<p class="hint">No votes yet. Switch on Blind, ask something, and vote.</p>'

    # All confidence intervals are drawn on one axis, which is just wide enough to hold them.
    axis_start = min(contestant.rating - contestant.margin for contestant in ratings)
    axis_end = max(contestant.rating + contestant.margin for contestant in ratings)
    axis_length = (axis_end - axis_start) or 1
    headings = "".join(f'<th scope="col">{heading}</th>' for heading in _HEADINGS)
    rows = "".join(_render_row(contestant, axis_start, axis_length) for contestant in ratings)

    def write_votes(file: IO[bytes]) -> None:
        file.write(vote_store.to_jsonl().encode())

    download_url = make_download_url("votes.jsonl", "application/jsonl", write_votes, subject="")  # There is only one.
    return (
        f'<div class="card"><div class="scrolls"><table><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table>'
        f'</div><p class="hint">Bradley-Terry ratings from {plural(len(votes), "vote")}. A lead of 100 means winning '
        f"64% of the time. A rank needs {_MIN_VOTES_FOR_RANK} votes, and is shared until the difference is clear. "
        f'<a href="{download_url}" download>Download the votes</a></p></div>'
    )


def _render_row(contestant: Rating, axis_start: float, axis_length: float) -> str:
    """Return the row of one model with its settings, with a bar that shows its confidence interval."""
    bar_left = (contestant.rating - contestant.margin - axis_start) / axis_length
    bar_width = 2 * contestant.margin / axis_length
    bar = f'<span class="interval"><i style="margin-left:{bar_left:.1%};width:{bar_width:.1%}"></i></span>'
    values = (
        f"{contestant.rating:.0f}",
        f"{bar} ± {contestant.margin:.0f}",
        f"{contestant.votes:,}",
        f"{contestant.wins:,}",
        f"{contestant.ties:,}",
        f"{contestant.all_bad:,}",
    )
    value_cells = "".join(f"<td>{value}</td>" for value in values)
    rank = contestant.rank if contestant.votes >= _MIN_VOTES_FOR_RANK else "<small>too few votes</small>"
    return f'<tr><td>{rank}</td><th scope="row">{escape(contestant.name)}</th>{value_cells}</tr>'
