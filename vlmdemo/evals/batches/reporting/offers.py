"""Offers a batch without labels the three ways to a verdict: votes, a judge and a reference column.

Each offer has a button and a command. The report shows the buttons inside the page, and the commands as a file.
"""

import shlex
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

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
        offers += [
            Offer("vote", "Vote", "Pick the better of two answers, blind.", f"vlmdemo open {shlex.quote(out)}"),
            Offer("judge", "Ask a judge", "Let a model pick, and see if it can be trusted.", "--judge ID"),
        ]
    purpose = "See how often each column agrees with the one you use now."
    offers.append(Offer("reference", "Set a reference", purpose, "--reference COLUMN"))
    is_taken = {
        "vote": evidence.votes and evidence.votes.vote_count,  # The votes' own section then offers to go on.
        "judge": evidence.judge and evidence.judge.trusted,
        "reference": evidence.agreement,
    }
    return [offer for offer in offers if not is_taken[offer.name]]


def render_offers(offers: Sequence[Offer]) -> str:
    """Return the offers as HTML, or "" if there are none."""
    items = "".join(
        f'<div class="offer"><button type="button" data-offer="{offer.name}" hidden>{offer.label}</button>'
        f"<p>{offer.purpose}</p><code>{escape(offer.command)}</code></div>"
        for offer in offers
    )
    return f'<div class="offers">{items}</div>' if offers else ""


def format_offers(offers: Sequence[Offer]) -> str:
    """Return the offers as lines of text for a terminal."""
    width = max((len(offer.command) for offer in offers), default=0)
    text_lines = [f"  {offer.command:<{width}}  {offer.purpose}" for offer in offers]
    return "\n".join(["For a verdict without labels:", *text_lines])
