"""Offers a batch without labels the three ways to a verdict: votes, a judge and a reference column.

Each offer has a button and a command. The report shows the buttons inside the page. As a file, it folds the commands.
"""

import shlex
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from vlmdemo.evals.batches.preferences.evidence import count_inputs_for_winner
from vlmdemo.evals.batches.reporting.conclusion import Evidence
from vlmdemo.evals.batches.reporting.standings import Standing


class Offer(NamedTuple):
    name: str  # "vote", "judge" or "reference".
    label: str
    purpose: str
    command: str  # A whole command, or the flags to add to the batch's own.


def list_offers(standings: Sequence[Standing], evidence: Evidence, out: str = "DIR") -> list[Offer]:
    """Return the ways that are open to a batch and not yet taken. A batch with labels gets none."""
    answered = [standing for standing in standings if standing.failed < standing.cell_count]
    if not answered or evidence.has_labels:
        return []
    offers = []
    if len(answered) > 1:  # A vote and a judge both choose between two answers.
        purpose = "Pick the better of two answers, blind."
        needed_count = count_inputs_for_winner(len(answered))
        if max(standing.cell_count for standing in answered) < needed_count:
            purpose += f" This batch is too small for a winner, which takes at least {needed_count} inputs."
        offers += [
            Offer("vote", "Vote", purpose, f"vlmdemo open {shlex.quote(out)}"),
            Offer("judge", "Ask a judge", "Let a model pick, and see if it can be trusted.", "--judge ID"),
        ]
    purpose = "See how often each column agrees with the one in use now."
    offers.append(Offer("reference", "Set a reference", purpose, "--reference COLUMN"))
    is_taken = {
        "vote": evidence.votes and evidence.votes.vote_count,  # The votes' own section then offers to go on.
        "judge": evidence.judge and evidence.judge.trusted,
        "reference": evidence.agreement,
    }
    return [offer for offer in offers if not is_taken[offer.name]]


def render_offers(offers: Sequence[Offer]) -> str:
    """Return the offers as cards for the page, or "" if there are none."""
    items = "".join(
        f'<div class="offer"><button type="button" data-offer="{offer.name}" hidden>{offer.label}</button>'
        f"<p>{offer.purpose}</p></div>"
        for offer in offers
    )
    return f'<div class="offers">{items}</div>' if offers else ""


def render_offer_commands(offers: Sequence[Offer]) -> str:
    """Return the offers as a fold for a file that is opened on its own, or "" if there are none."""
    items = "".join(f"<li><code>{escape(offer.command)}</code> {offer.purpose}</li>" for offer in offers)
    summary = "<summary>Other ways to a verdict, for whoever has the batch’s folder</summary>"
    return f'<details class="without-page">{summary}<ul class="hint">{items}</ul></details>' if offers else ""


def format_offers(offers: Sequence[Offer]) -> str:
    """Return the offers as lines of text for a terminal."""
    width = max((len(offer.command) for offer in offers), default=0)
    text_lines = [f"  {offer.command:<{width}}  {offer.purpose}" for offer in offers]
    return "\n".join(["For a verdict without labels:", *text_lines])
