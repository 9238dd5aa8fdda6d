"""Sums up each column's agreement with the reference column, and says whether one can replace it.

A column can replace the reference if it agrees at least `MIN_AGREEMENT` of the time with 95% confidence, even if all
that the rules are unsure of differs. It cannot if it falls short of that even if all of it agrees.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlmdemo.core.units import plural
from vlmdemo.evals.batches.agreement import FREE_TEXT, Comparison, read_comparison
from vlmdemo.evals.batches.reporting.standings import Z_95, Score, Standing, compute_wilson_interval
from vlmdemo.evals.batches.reporting.verdict import Verdict
from vlmdemo.evals.batches.storage.results import Line

MIN_AGREEMENT = 0.9

_MAX_FREE_TEXT_SHARE = 0.25  # With more answers that no rule can compare, a figure would say more about their wording.
_MIN_SAVING = 0.1  # Less is within a run's noise.
_MIN_QUESTIONS = math.ceil(Z_95**2 * MIN_AGREEMENT / (1 - MIN_AGREEMENT))  # With fewer, full agreement proves nothing.
_CAVEAT = "Agreement does not say which of two answers is better. The report lists the disagreements first."


class ColumnAgreement(NamedTuple):
    """One column's agreement with the reference, each figure with its 95% interval."""

    best_guess: Score  # Its interval spans the other two, and so holds whatever the unsure answers mean.
    cautious: Score  # With all that is unsure as a disagreement.
    hopeful: Score  # And as an agreement.
    comparisons: Sequence[Comparison]


class AgreementReport(NamedTuple):
    reference: str  # The reference column's spec.
    columns: dict[str, ColumnAgreement]  # By spec. It has only the columns that get a figure.
    free_text_columns: set[str]  # The specs of those that get none, since their answers are free text.


def summarize_agreement(lines: Iterable[Line]) -> AgreementReport | None:
    """Return the columns' agreement, or None if the batch has no reference column."""
    reference = None
    comparisons_by_column: dict[str, list[Comparison]] = defaultdict(list)
    for line in lines:
        reference = line.get("compared", {}).get("reference", reference)
        if comparison := read_comparison(line):
            comparisons_by_column[line["column"]].append(comparison)
    if reference is None:
        return None
    report = AgreementReport(reference, {}, set())
    for spec, comparisons in comparisons_by_column.items():
        if sum(each.rule == FREE_TEXT for each in comparisons) > _MAX_FREE_TEXT_SHARE * len(comparisons):
            report.free_text_columns.add(spec)
            continue
        totals = [each.total for each in comparisons]
        guessed = compute_wilson_interval([each.agreed / each.total for each in comparisons], totals)
        cautious = compute_wilson_interval([each.least / each.total for each in comparisons], totals)
        hopeful = compute_wilson_interval([each.most / each.total for each in comparisons], totals)
        best_guess = guessed._replace(low=cautious.low, high=hopeful.high)
        report.columns[spec] = ColumnAgreement(best_guess, cautious, hopeful, comparisons)
    return report


def format_agreement(report: AgreementReport, spec: str) -> str:
    """Return a column's figure for the table."""
    if spec == report.reference:
        return "reference"
    if spec not in report.columns:
        return "free text" if spec in report.free_text_columns else ""
    score = report.columns[spec].best_guess
    return f"{_format_share(score.mean)} ({_format_share(score.low)}–{_format_share(score.high)})"


def build_agreement_verdict(
    report: AgreementReport, standings: Sequence[Standing], has_decision: bool = False
) -> Verdict:
    """Return the verdict on replacing the reference, which never has a winner.

    `has_decision` tells whether scores, votes or a judge have already settled which column is better.
    """
    reference = next(standing for standing in standings if standing.spec == report.reference)
    others = [standing for standing in standings if standing is not reference]
    if not others:
        return Verdict(f"No decision yet: there is no other column to hold against {reference.title}.")
    measured = [standing for standing in others if standing.spec in report.columns]
    evidence = [_describe_agreement(standing, report.columns[standing.spec], reference) for standing in measured]
    if free_text := [standing.title for standing in others if standing.spec in report.free_text_columns]:
        evidence.append(
            f"There is no agreement figure for {'; '.join(free_text)}: the answers are free text, and no rule can "
            "tell whether two wordings mean the same."
        )
    if reference.failed:
        evidence.append(f"Not counted: {plural(reference.failed, 'question')} on which the reference failed.")

    if len({standing.cell_count for standing in standings}) > 1:
        advice = "No decision yet: the batch needs another run to finish."
    elif measured:
        advice = _advise(measured, report, reference)
    elif free_text:
        advice = "" if has_decision else "No decision yet: free text takes blind votes or a judge."
    else:
        advice = "No decision yet: the batch needs another run, once what failed is fixed."
    verdict = Verdict(advice, "\n".join(evidence), _CAVEAT if measured else "")
    return verdict.narrow_to("on replacing the reference") if has_decision else verdict


def _advise(measured: Sequence[Standing], report: AgreementReport, reference: Standing) -> str:
    bar = _format_share(MIN_AGREEMENT)
    close_enough = [each for each in measured if report.columns[each.spec].cautious.low >= MIN_AGREEMENT]
    # A page's words can be nearly all the same while its amounts are not.
    replacements = [each for each in close_enough if not _count_differing_numbers(report.columns[each.spec])]
    if replacements:
        chosen = min(replacements, key=_get_price)
        least = _format_share(report.columns[chosen.spec].cautious.low)
        saving = _describe_saving(chosen, reference)
        gain = f"and it {saving}" if saving else "but it saves nothing"
        return f"{chosen.title} can replace {reference.title}: its agreement is at least {least}, {gain}."
    if close_enough:
        chosen = min(close_enough, key=_get_price)
        return f"No decision yet: {chosen.title} has nearly the reference's words, but some of its numbers differ."

    still_open = [each for each in measured if report.columns[each.spec].hopeful.high >= MIN_AGREEMENT]
    if not still_open:
        return f"Keep {reference.title} if the answers must stay the same: every measured agreement is below {bar}."
    closest = max(still_open, key=lambda standing: report.columns[standing.spec].best_guess.mean)
    agreement = report.columns[closest.spec]
    if len(agreement.comparisons) < _MIN_QUESTIONS:
        return f"No decision yet: more questions are needed. An agreement of {bar} takes at least {_MIN_QUESTIONS}."
    if agreement.hopeful.low >= MIN_AGREEMENT or agreement.cautious.high < MIN_AGREEMENT:
        return f"No decision yet: a person must read the answers of {closest.title} that may mean the same."
    return f"No decision yet: more questions are needed, as {closest.title} may agree more or less than {bar}."


def _describe_agreement(standing: Standing, agreement: ColumnAgreement, reference: Standing) -> str:
    comparisons = agreement.comparisons
    score = agreement.best_guess
    total = sum(each.total for each in comparisons)
    agreed = sum(each.agreed for each in comparisons)
    if any(each.rule in ("marks", "document", "overlap") for each in comparisons):
        amount = f"over {plural(len(comparisons), 'answer')}"
    else:
        units = {"field" if each.rule == "fields" else "answer" for each in comparisons}
        counted = plural(total, units.pop()) if len(units) == 1 else f"{total:,} fields and plain answers"
        amount = f"on {agreed:,.0f} of {counted}"
    low, high = _format_share(score.low), _format_share(score.high)
    text = f"{standing.title} agrees with the reference {amount}: {_format_share(score.mean)}"
    if unsure_count := sum(each.least < each.most for each in comparisons):
        text += (
            f" at a guess. The rules are unsure of {plural(unsure_count, 'answer')}, "
            f"so it may be anywhere between {low} and {high}."
        )
    else:
        text += f" (95% interval {low}–{high})."
    if saving := _describe_saving(standing, reference):
        text += f" It {saving}."
    if differing_count := _count_differing_numbers(agreement):
        text += f" It differs in {plural(differing_count, 'number')}."
    if standing.unscored_errors:
        text += f" Not counted: {plural(len(standing.unscored_errors), 'cell')} that failed."
    return text


def _describe_saving(standing: Standing, reference: Standing) -> str:
    """Return a text such as "takes 40% less time and 70% less memory", or "" if the column saves nothing."""
    costs = {
        "money": (standing.cost_per_thousand, reference.cost_per_thousand),
        "time": (standing.seconds, reference.seconds),
        "memory": (standing.weights_bytes, reference.weights_bytes),
    }
    savings = [
        f"{min(1 - own / other, 0.99):.0%} less {name}"
        for name, (own, other) in costs.items()
        if own and other and 1 - own / other >= _MIN_SAVING
    ]
    return f"takes {' and '.join(savings)}" if savings else ""


def _get_price(standing: Standing) -> tuple[float, float]:
    return standing.cost_per_thousand or 0, standing.seconds or 0


def _count_differing_numbers(agreement: ColumnAgreement) -> int:
    return sum(each.differing_numbers for each in agreement.comparisons)


def _format_share(share: float) -> str:
    """Return a percentage that is rounded down, so that "100%" means all and "at least" holds."""
    return f"{math.floor(round(100 * share, 6))}%"
