"""Writes the verdict on documents that were converted to Markdown: which column is good enough, and which is best.

A *wrong number* is one that was lost or invented. One of those matters more than a word, so the column with the best
text is the winner only if no other has clearly fewer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.reporting import significance
from vlmdemo.evals.batches.reporting.standings import PageCheck, QuestionKey, QuestionScore, Standing
from vlmdemo.evals.scoring.metrics import METRICS

# To be good enough, a column must reach these text scores, and have no wrong number.
_MIN_MEAN_SCORE = 0.95
_MIN_PAGE_SCORE = 0.8

# A column has clearly fewer wrong numbers than another if it has this many fewer, and at most this share of them.
_MIN_NUMBER_GAP = 2
_MAX_NUMBER_SHARE = 0.8

_MIN_TABLE_GAP = 0.02  # A smaller lead in the table score is not worth a sentence.
_MIN_SAVING_FACTOR = 1.1
_FINDINGS_PER_COLUMN = 2

REFERENCE_NAMES = {
    "file": "a file beside the input",
    "expected": "the table's expected text",
    "text layer": "the PDF's own text",
    "OCR layer": "the PDF's hidden OCR layer",
}


class DocumentVerdict(NamedTuple):
    """The fields of a `Verdict`. The evidence has a line for each column."""

    advice: str
    evidence: str
    grading: str
    winner: str | None


@dataclass(eq=False)
class _Converter:
    """A column, with its results on the pages that are scored in every column."""

    standing: Standing
    scores: list[QuestionScore]
    checks: dict[QuestionKey, PageCheck]  # A page that was only graded by hand has none.

    @property
    def title(self) -> str:
        return self.standing.title

    @property
    def text_score(self) -> float:
        return fmean(score.share for score in self.scores)

    @property
    def table_score(self) -> float | None:
        scores = [check.table_score for check in self.checks.values() if check.table_score is not None]
        return fmean(scores) if scores else None

    @property
    def lost(self) -> int:
        return sum(check.lost_count for check in self.checks.values())

    @property
    def invented(self) -> int:
        return sum(check.invented_count for check in self.checks.values())

    @property
    def wrong(self) -> int:
        return self.lost + self.invented

    @property
    def is_good_enough(self) -> bool:
        worst_score = min(score.share for score in self.scores)
        return self.text_score >= _MIN_MEAN_SCORE and worst_score >= _MIN_PAGE_SCORE and not self.wrong


def judge_documents(standings: Sequence[Standing]) -> DocumentVerdict | None:
    """Return the verdict on the columns that have checked pages, or None if they have no scored page in common."""
    checked = [standing for standing in standings if standing.page_checks]
    if not checked:
        return None
    pages = [page for page in checked[0].scores_by_question if all(page in one.scores_by_question for one in checked)]
    if not pages:
        return None
    converters = [
        _Converter(
            standing,
            scores=[standing.scores_by_question[page] for page in pages],
            checks={page: standing.page_checks[page] for page in pages if page in standing.page_checks},
        )
        for standing in checked
    ]
    ranked = sorted(converters, key=lambda converter: (-converter.text_score, converter.wrong))
    winner = _find_winner(ranked)
    advice = [_say_what_is_good_enough(ranked), *_describe_trade_offs(ranked), _describe_race(ranked, winner)]
    return DocumentVerdict(
        advice=" ".join(sentence for sentence in advice if sentence),
        evidence="\n".join(_describe_converter(converter) for converter in ranked),
        grading=_describe_references(converters),
        winner=winner.standing.spec if winner else None,
    )


def _find_winner(ranked: Sequence[_Converter]) -> _Converter | None:
    leader, *rivals = ranked
    if not rivals or _is_beaten_on_numbers(leader, rivals):
        return None
    is_clear = all(significance.is_clearly_better(leader.scores, rival.scores) for rival in rivals)
    return leader if is_clear else None


def _is_beaten_on_numbers(leader: _Converter, rivals: Sequence[_Converter]) -> bool:
    for rival in rivals:
        loses_fewer = _is_clearly_fewer(rival.lost, leader.lost) and not _is_clearly_fewer(leader.wrong, rival.wrong)
        if loses_fewer or _is_clearly_fewer(rival.wrong, leader.wrong):
            return True
        if rival.is_good_enough and not leader.is_good_enough:
            return True
    return False


def _is_clearly_fewer(count: int, other_count: int) -> bool:
    return other_count - count >= _MIN_NUMBER_GAP and count <= _MAX_NUMBER_SHARE * other_count


def _say_what_is_good_enough(ranked: Sequence[_Converter]) -> str:
    page_count = len(ranked[0].scores)
    scope = "this page" if page_count == 1 else f"these {page_count:,} pages"
    good = [converter for converter in ranked if converter.is_good_enough]
    if not good:
        subject = "No column is" if len(ranked) > 1 else f"{ranked[0].title} is not"
        return f"{subject} good enough to use unchecked on {scope}."
    if len(good) == 1:
        return f"{good[0].title} is good enough on {scope}."
    sentence = f"Good enough on {scope}: {'; '.join(converter.title for converter in good)}."
    by_money = all(converter.standing.cost_per_thousand for converter in good)
    prices = {one: (one.standing.cost_per_thousand if by_money else one.standing.seconds) or 0 for one in good}
    cheapest, next_cheapest, *_ = sorted(good, key=prices.__getitem__)
    if prices[cheapest] and prices[next_cheapest] >= _MIN_SAVING_FACTOR * prices[cheapest]:
        sentence += f" Of those, {cheapest.title} is the {'cheapest' if by_money else 'fastest'}."
    return sentence


def _describe_trade_offs(ranked: Sequence[_Converter]) -> list[str]:
    """Return a sentence on each column that is the best at something other than the text."""
    leader = ranked[0]
    strengths: dict[_Converter, list[str]] = {}
    best = min(ranked, key=lambda converter: converter.lost)
    if best is not leader:
        strengths.setdefault(best, []).append(f"loses fewer numbers ({best.lost:,} against {leader.lost:,})")
    # A column that writes nothing invents nothing, so this counts only if it has fewer wrong numbers in all.
    best = min(ranked, key=lambda converter: converter.wrong)
    if best.invented < leader.invented:
        strength = f"invents fewer numbers ({best.invented:,} against {leader.invented:,})"
        strengths.setdefault(best, []).append(strength)
    elif best is not leader and best not in strengths:
        strengths[best] = [f"loses fewer numbers ({best.lost:,} against {leader.lost:,})"]
    best = max(ranked, key=lambda converter: converter.table_score or 0)
    if best.table_score and leader.table_score is not None and best.table_score - leader.table_score >= _MIN_TABLE_GAP:
        strength = f"has the better tables ({best.table_score:.1%} against {leader.table_score:.1%})"
        strengths.setdefault(best, []).append(strength)

    sentences = []
    for rival, phrases in strengths.items():
        lead = "the better text" if leader.text_score > rival.text_score else "as good a text"
        sentence = (
            f"{_name_beside(leader, rival)} has {lead} ({leader.text_score:.1%} against {rival.text_score:.1%}), "
            f"but {_name_beside(rival, leader)} {' and '.join(phrases)}"
        )
        if rival.lost < leader.lost and rival.invented > leader.invented:
            sentence += f", though it invents more ({rival.invented:,} against {leader.invented:,})"
        sentences.append(f"{sentence}.")
    return sentences


def _name_beside(converter: _Converter, other: _Converter) -> str:
    """Return a column's title, and say that it is in full precision if the other is the same model in 4-bit."""
    column, other_column = Column.parse(converter.standing.spec), Column.parse(other.standing.spec)
    is_full = column.model == other_column.model and other_column.four_bit and not column.four_bit
    return f"{converter.title} in full precision" if is_full else converter.title


def _describe_race(ranked: Sequence[_Converter], winner: _Converter | None) -> str:
    leader, *rivals = ranked
    if winner:
        return f"The winner is {winner.title}: the lead of its text is more than chance."
    if len(leader.scores) < significance.MIN_QUESTIONS:
        goal = "for a winner" if rivals else "to rely on this"
        return f"There are too few pages {goal}: it takes at least {significance.MIN_QUESTIONS}."
    if not rivals:
        return ""
    if _is_beaten_on_numbers(leader, rivals):
        return "There is no winner, since the column with the best text falls short in other ways."
    if leader.text_score == rivals[0].text_score:
        return f"There is no winner: {leader.title} and {rivals[0].title} are level on the text."
    return f"There is no winner: {leader.title} has the best text, but its lead could be chance."


def _describe_converter(converter: _Converter) -> str:
    """Return a column's figures, and what was found on its worst page."""
    standing = converter.standing
    score_title = METRICS[standing.metric].title if standing.metric else "text score"
    figures = [
        f"{score_title} {converter.text_score:.1%}",
        f"{plural(converter.lost, 'number')} lost and {converter.invented:,} invented",
    ]
    if converter.table_score is not None:
        figures.append(f"table score {converter.table_score:.1%}")
    if standing.seconds is not None:
        figures.append(f"{standing.seconds:.1f} s a page")
    if standing.cost_per_thousand is not None:
        figures.append(f"{format_money(standing.cost_per_thousand)} for 1,000 pages")
    description = f"{converter.title}: {', '.join(figures)}."

    def rank_page(page: QuestionKey) -> tuple[int, float]:
        check = converter.checks[page]
        return check.lost_count + check.invented_count, -standing.scores_by_question[page].share

    pages_with_findings = [page for page, check in converter.checks.items() if check.findings]
    if not pages_with_findings:
        return description
    worst = max(pages_with_findings, key=rank_page)
    place = worst.files[0] + (f", page {worst.page}" if worst.page else "")
    return f"{description} In {place}: {' '.join(converter.checks[worst].findings[:_FINDINGS_PER_COLUMN])}"


def _describe_references(converters: Sequence[_Converter]) -> str:
    """Say what the pages were held against, what was left out, and what counts as good enough."""
    first = converters[0]
    kinds = Counter(check.reference for check in first.checks.values())
    sources = [f"{REFERENCE_NAMES[kind]} for {plural(count, 'page')}" for kind, count in kinds.items()]
    sentences = [f"The reference was {', and '.join(sources)}."] if sources else []
    if "OCR layer" in kinds:
        sentences.append("An OCR layer is a weaker reference, since its own mistakes count against a model.")
    unscored_count = max(converter.standing.cell_count for converter in converters) - len(first.scores)
    if unscored_count:
        sentences.append(f"Left out, for lack of a reference or of an answer: {plural(unscored_count, 'page')}.")
    if all(converter.table_score is None for converter in converters):
        sentences.append("There is no table score, which needs a table in a reference file or an expected text.")
    by_hand_count = sum(score.grader == "person" for converter in converters for score in converter.scores)
    if by_hand_count:
        sentences.append(f"Graded by hand: {plural(by_hand_count, 'answer')}.")
    sentences.append(
        f"Good enough means a score of at least {_MIN_MEAN_SCORE:.0%}, no page below {_MIN_PAGE_SCORE:.0%}, "
        "and no number lost or invented. The text score does not see a value that stands in the wrong cell."
    )
    return " ".join(sentences)
