"""Gathers all that a batch has to go by besides its scores, and puts its verdicts in the order of their strength.

The first verdict names the batch's winner, if it has one. That comes from labels if there are any, else from a person's
grades or settled votes, else from a trusted judge. Agreement with a reference column never names one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vlmdemo.evals.batches.judging.report import JudgeReport, read_judge_report
from vlmdemo.evals.batches.preferences.voting import VotingState, read_voting_state
from vlmdemo.evals.batches.reporting.agreement_verdict import (
    AgreementReport,
    build_agreement_verdict,
    summarize_agreement,
)
from vlmdemo.evals.batches.reporting.judge_summary import describe_judging
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.verdict import Verdict, build_verdict
from vlmdemo.evals.batches.storage.results import Line, ResultsFolder
from vlmdemo.evals.batches.storage.votes import VoteStore


class Evidence(NamedTuple):
    """What is known of a batch's columns besides their standings. A part is None if the batch does not have it."""

    has_labels: bool = False  # Whether any right answer is known, or any page's true text.
    votes: VotingState | None = None
    judge: JudgeReport | None = None
    agreement: AgreementReport | None = None

    def count_wins(self, spec: str) -> int | None:
        """Return how many pairs a column won by the person's votes, or else by a trusted judge's, or else None."""
        ranking = self.judge.ranking if self.judge and self.judge.trusted else None
        if self.votes and self.votes.vote_count:
            ranking = self.votes.ranking
        return sum(row.wins for row in ranking.rows if row.spec == spec) if ranking else None


def read_evidence(folder: ResultsFolder, lines: Sequence[Line]) -> Evidence:
    """Return the evidence in a folder. `lines` are its results, which may be slim."""
    return Evidence(
        has_labels=any(line["expected"] or line.get("reference") for line in lines),
        votes=read_voting_state(folder) if VoteStore(folder).votes else None,
        judge=read_judge_report(folder),
        agreement=summarize_agreement(lines),
    )


def list_verdicts(standings: Sequence[Standing], evidence: Evidence, is_brief: bool = False) -> list[Verdict]:
    """Return at least one verdict, with the strongest first.

    The report has sections for the votes and the judge. So `is_brief` gives only their advice, and only if it leads.
    """
    by_scores = build_verdict(standings)
    by_preference = []  # Each with whether it is decided.
    if evidence.votes and evidence.votes.vote_count:
        by_preference.append((_build_votes_verdict(evidence.votes, standings), evidence.votes.ranking.is_settled))
    has_decision = bool(by_scores.winner) or any(is_decided for _, is_decided in by_preference)
    if evidence.judge:
        by_judge = _build_judges_verdict(evidence.judge, standings, has_decision)
        by_preference.append((by_judge, bool(by_judge.winner)))
        has_decision = has_decision or bool(by_judge.winner)

    verdicts = [verdict for verdict, is_decided in by_preference if is_decided]
    if evidence.agreement:
        verdicts.append(build_agreement_verdict(evidence.agreement, standings, has_decision))
    verdicts += [verdict for verdict, is_decided in by_preference if not is_decided]
    if evidence.has_labels or by_scores.winner or not verdicts:
        verdicts.insert(0, by_scores)
    elif any(standing.is_scored for standing in standings):  # Some answers are graded by hand.
        verdicts.append(by_scores.narrow_to("by the grades given by hand") if has_decision else by_scores)
    if not is_brief:
        return verdicts

    with_sections = [verdict for verdict, _ in by_preference]
    leading, *others = verdicts
    if leading in with_sections:
        leading = leading._replace(evidence="")
    return [leading, *(verdict for verdict in others if verdict not in with_sections)]


def _build_votes_verdict(votes: VotingState, standings: Sequence[Standing]) -> Verdict:
    ranking = votes.ranking
    if ranking.winner:
        advice = f"By blind votes, use {_get_title(ranking.winner, standings)}."
    elif ranking.conclusion == "no_pairs" and (leader := ranking.leader):
        title = _get_title(leader.spec, standings)
        advice = f"{title} leads {leader.wins:,} to {leader.losses:,}, but the votes are too few to settle it."
    elif ranking.conclusion == "no_pairs":
        advice = "No column leads, and the votes are too few to settle it."
    elif ranking.is_settled:
        advice = "By blind votes, no column wins."
    else:
        advice = "No decision yet by blind votes."
    return Verdict(advice, votes.message, winner=ranking.winner)


def _build_judges_verdict(judge: JudgeReport, standings: Sequence[Standing], has_decision: bool) -> Verdict:
    if judge.winner:
        advice = f"By the judge's votes, use {_get_title(judge.winner, standings)}."
    elif judge.ranking is None:
        advice = ""  # With labels, it only helps to grade, and the scores decide.
    elif judge.trusted or not judge.checks.judged.total:
        advice = "By the judge's votes, no column wins."
    elif has_decision:
        advice = ""  # No other judge is needed.
    else:
        advice = "No decision yet: that takes blind votes, or another judge."
    return Verdict(advice, describe_judging(judge), winner=judge.winner)


def _get_title(spec: str, standings: Sequence[Standing]) -> str:
    return next(standing.title for standing in standings if standing.spec == spec)
