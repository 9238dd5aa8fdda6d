"""Writes the top of a report: its conclusion, the date, how it was graded, the user's note and the licences."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date
from html import escape

from vlmdemo.chat.column import Column
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reporting.conclusion import Evidence
from vlmdemo.evals.batches.reporting.document import (
    Foreword,
    ModelTerms,
    find_terms,
    format_date,
    render_header,
    render_note,
)
from vlmdemo.evals.batches.reporting.document_verdict import REFERENCE_NAMES
from vlmdemo.evals.batches.reporting.redaction import Redactor
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.verdict import Verdict
from vlmdemo.evals.scoring.metrics import METRICS

# A column's title may quote a prompt, whose full stops do not end the sentence.
_FIRST_SENTENCE = re.compile(r"(?:“[^”]*”|[^“])*?\.(?= |$)")
_NO_CONCLUSION = "No decision yet: these answers have no scores."


def split_conclusion(verdicts: Sequence[Verdict]) -> tuple[str, list[Verdict]]:
    """Return the first sentence of the strongest advice, and the verdicts without it."""
    remaining = list(verdicts)
    for index, verdict in enumerate(verdicts):
        if verdict.advice:
            match = _FIRST_SENTENCE.match(verdict.advice)
            conclusion = match[0] if match else verdict.advice
            remaining[index] = verdict._replace(advice=verdict.advice.removeprefix(conclusion).strip())
            return conclusion, remaining
    return _NO_CONCLUSION, remaining


def render_headline(conclusion: str, grading: str, day: date, foreword: Foreword) -> str:
    """Return the conclusion as a heading, with the user's title above it and their note below."""
    title = f'<p class="own-title" dir="auto">{escape(foreword.title)}</p>' if foreword.title else ""
    header = render_header(conclusion, f"{format_date(day)} · {grading}")
    label = "Edit the title and note" if any(foreword) else "Add a title and note"
    # The report's style shows the button only inside the page, which can store what is typed.
    button = f'<button type="button" class="edit-foreword" hidden>{label}</button>'
    return f'<div class="headline">{title}{header}{render_note(foreword.note)}{button}</div>'


def describe_grading(standings: Sequence[Standing], evidence: Evidence) -> str:
    """Return every way in which the answers were graded, each with how many."""
    ways = _list_ways_of_scoring(standings)
    if evidence.votes and evidence.votes.vote_count:
        ways.append(f"by {plural(evidence.votes.vote_count, 'blind vote')}")
    judge = evidence.judge
    if judge and judge.ranking is not None and judge.checks.judged.total:
        trust = "" if judge.trusted else ", which failed its checks"
        ways.append(f"by the judge {Column.parse(judge.docket.judge).title}{trust}")
    if evidence.agreement:
        compared = evidence.agreement.reference
        reference = next((standing.title for standing in standings if standing.spec == compared), compared)
        ways.append(f"by agreement with the reference column, {reference}")
    return f"Graded {'; '.join(ways)}" if ways else "Not graded"


def list_terms(standings: Sequence[Standing], redactor: Redactor) -> list[ModelTerms]:
    """Return the licence of each model, however many columns it has."""
    terms: dict[str, ModelTerms] = {}
    for standing in sorted(standings, key=lambda standing: standing.source is None):  # Only an answer has a source.
        model = Column.parse(standing.spec).model
        terms.setdefault(model, find_terms(redactor.name_model(model), model, standing.source))
    return list(terms.values())


def _list_ways_of_scoring(standings: Sequence[Standing]) -> list[str]:
    counts: Counter[str] = Counter()
    for standing in standings:
        rule = f"by {METRICS[standing.metric].title}" if standing.metric else "by rule"
        for question, score in standing.scores_by_question.items():
            check = standing.page_checks.get(question)
            if score.grader == "person":
                counts["by hand"] += 1
            elif score.grader == "judge":
                counts["by a judge where the rule was unsure"] += 1
            elif score.grader == "rule":
                truth = REFERENCE_NAMES[check.reference] if check else "the expected answers"
                counts[f"{rule} against {truth}"] += 1
    return [f"{way} ({plural(count, 'answer')})" for way, count in counts.most_common()]
