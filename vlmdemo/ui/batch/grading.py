"""Stores the grades and votes that `grading.js` relays from a report's frame, and makes the reply.

A request has changes by their ids. A grade's id is its answer's, and a vote's begins with "vote:". The id "ballot"
changes nothing, and asks for the *ballot*: the next pairs to vote on, and how far the voting is. The id "foreword"
has the user's title and note.
"""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.grading import render_current_summary, store_foreword, store_grades
from vlmdemo.evals.batches.preferences.voting import VotingState, read_voting_state, store_votes
from vlmdemo.evals.batches.reporting.document import Foreword
from vlmdemo.evals.batches.storage.results import RESULTS_JSONL, ResultsFolder
from vlmdemo.evals.masking import make_names_pattern

_VOTE_PREFIX = "vote:"
_BALLOT_ID = "ballot"
_FOREWORD_ID = "foreword"
_MODEL_ID_FIELDS = ("model", "source", "served_model")


def store_changes(folder: ResultsFolder, changes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Store the changes, and return which were "stored" and "refused". After a UserError, all may be sent again."""
    votes = {change_id: change for change_id, change in changes.items() if change_id.startswith(_VOTE_PREFIX)}
    grades = {
        change_id: changes[change_id] for change_id in changes if change_id not in (_BALLOT_ID, _FOREWORD_ID, *votes)
    }
    reply: dict[str, Any] = {"stored": {}, "refused": {}}
    if grades:
        reply = store_grades(folder, grades)._asdict()

    state = None
    for vote_id, vote in votes.items():
        state = store_votes(folder, [vote])  # One at a time, since a refusal does not say which vote it is about.
        if state.refused:
            reply["refused"][vote_id] = state.refused[0]
        else:
            reply["stored"][vote_id] = {}
    if _FOREWORD_ID in changes:
        typed = changes[_FOREWORD_ID]
        try:
            foreword = Foreword.from_typed(str(typed.get("title", "")), str(typed.get("note", "")))
        except UserError as error:
            reply["refused"][_FOREWORD_ID] = str(error)
        else:
            store_foreword(folder, *foreword)
            reply["stored"][_FOREWORD_ID] = {}
    if votes or _FOREWORD_ID in changes:
        reply["summary"] = render_current_summary(folder)
    if _BALLOT_ID in changes:
        state = state or read_voting_state(folder)
        reply["stored"][_BALLOT_ID] = {}
    if state:
        reply["ballot"] = _make_ballot(folder, state)
    return reply


def is_read_only(changes: Mapping[str, Any]) -> bool:
    """Tell whether a request only asks for the ballot."""
    return set(changes) <= {_BALLOT_ID}


def _make_ballot(folder: ResultsFolder, state: VotingState) -> dict[str, Any]:
    """Return what the blind view needs. It has no ranking, whose changes would tell who gave the last answers."""
    results = folder.path / RESULTS_JSONL
    return {
        "pairs": [list(pair) for pair in state.next_pairs],
        "voteCount": state.vote_count,
        "conclusion": state.ranking.conclusion,
        "sizeWarning": state.size_warning,
        "names": _read_names_pattern(folder.path, results.stat().st_mtime_ns) if results.exists() else "",
    }


@lru_cache(maxsize=4)
def _read_names_pattern(path: Path, _modified_ns: int) -> str:
    """Return the pattern of the names of a batch's models. `_modified_ns` is only part of the cache's key."""
    lines = ResultsFolder(path).iter_lines()
    return make_names_pattern({line[name] for line in lines for name in _MODEL_ID_FIELDS if line.get(name)})
