"""Gathers all that a batch has to go by besides its scores, and puts its verdicts in the order of their strength."""

from collections.abc import Sequence
from typing import NamedTuple

from vlmdemo.evals.batches.reporting.agreement_verdict import (
    AgreementReport,
    build_agreement_verdict,
    summarize_agreement,
)
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.verdict import Verdict, build_verdict
from vlmdemo.evals.batches.storage.results import Line, ResultsFolder


class Evidence(NamedTuple):
    """What is known of a batch's columns without labels. Each part is None if the batch does not have it."""

    agreement: AgreementReport | None = None

    @property
    def ways_taken(self) -> list[str]:
        """The names of the offers that need not be made again."""
        return ["reference"] if self.agreement else []


def read_evidence(folder: ResultsFolder, lines: Sequence[Line]) -> Evidence:
    return Evidence(summarize_agreement(lines))


def list_verdicts(standings: Sequence[Standing], evidence: Evidence) -> list[Verdict]:
    verdicts = [build_agreement_verdict(evidence.agreement, standings)] if evidence.agreement else []
    if not verdicts or any(standing.is_scored for standing in standings):
        verdicts.insert(0, build_verdict(standings))
    return verdicts
