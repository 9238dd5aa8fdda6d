"""Writes a batch's *verdict*: a few sentences on which column to use, as far as its questions can tell.

The *leader* is the column with the highest score. It is the *winner* only if its lead over every other column is more
than chance, however the unsure answers are graded. A cheaper column is recommended only with a bound on how much worse
it can be.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.reporting import significance
from vlmdemo.evals.batches.reporting.significance import Scores
from vlmdemo.evals.batches.reporting.standings import QuestionKey, Standing, compute_pooled_share
from vlmdemo.evals.scoring.metrics import METRICS

_MIN_SAVING_FACTOR = 1.1  # A rival must be this much cheaper or faster to count. Less is within a run's noise.
_MAX_SHORTFALL = 0.1  # A cheaper column is recommended only if its score cannot be further below another's than this.


class Verdict(NamedTuple):
    text: str
    winner: str | None = None  # The winning column's spec, or None if nothing is settled.


@dataclass(eq=False)
class _Contender:
    """A column, with its scores on the questions that all the contenders share."""

    standing: Standing
    price: float  # In dollars if every contender costs money, and otherwise in seconds.
    scores: Scores  # With the rule's best guess for each unsure answer.
    worst_scores: Scores  # With every unsure answer wrong.
    best_scores: Scores  # With every unsure answer right.

    @classmethod
    def from_standing(cls, standing: Standing, questions: Sequence[QuestionKey], by_money: bool) -> "_Contender":
        scores = [standing.scores_by_question[question] for question in questions]
        return cls(
            standing=standing,
            price=(standing.cost_per_thousand if by_money else standing.seconds) or 0,
            scores=scores,
            worst_scores=[score._replace(right=score.least_right) for score in scores],
            best_scores=[score._replace(right=score.most_right) for score in scores],
        )

    @property
    def title(self) -> str:
        return self.standing.title

    @property
    def share(self) -> float:
        return compute_pooled_share(self.scores)


def build_verdict(standings: Sequence[Standing]) -> Verdict:
    """Return the verdict, or why there is none yet. For one column, it says only what keeps its score open."""
    obstacle = _find_obstacle(standings)
    if obstacle:
        return Verdict(obstacle)
    exclusions = [
        f"{standing.title} is left out, since it could not be asked: {standing.inability}"
        for standing in standings
        if standing.inability
    ]
    verdict = _judge([standing for standing in standings if not standing.inability])
    return verdict._replace(text=" ".join([verdict.text, *exclusions]).strip())


def _find_obstacle(standings: Sequence[Standing]) -> str:
    """Return what must happen before there can be a verdict, or ""."""
    if not any(standing.is_scored for standing in standings):
        return ""
    errors = [error for standing in standings for error in standing.unscored_errors]
    if errors:
        return (
            f"The verdict waits: {plural(len(errors), 'cell')} failed through no fault of the model's. "
            f"Fix that, and run the batch again. The first: {errors[0]}"
        )
    if len({standing.cell_count for standing in standings}) > 1:
        return "The verdict waits: the columns have not all answered the same questions yet. Run the batch again."
    if any(standing.counts_best_pages for standing in standings):
        return (
            "The verdict waits: these results put a question to each page of a document, and count the best page. "
            "Run the batch again, which asks about the whole document."
        )
    return ""


def _judge(standings: Sequence[Standing]) -> Verdict:
    """Return the verdict on the columns that could be asked."""
    if len(standings) == 1:
        return Verdict(_describe_open_score(standings[0]))
    if not any(standing.scores_by_question for standing in standings):
        timed = [standing for standing in standings if standing.seconds]
        if len(timed) < 2:
            return Verdict("")
        fastest = min(timed, key=lambda standing: standing.seconds or 0)
        return Verdict(f"Nothing was expected or graded, so there are no scores. The fastest was {fastest.title}.")

    questions = [
        question
        for question in standings[0].scores_by_question
        if all(question in standing.scores_by_question for standing in standings)
    ]
    if not questions:
        return Verdict("The verdict waits: no question has been graded in every column yet.")
    by_money = all(standing.cost_per_thousand for standing in standings)
    contenders = [_Contender.from_standing(standing, questions, by_money) for standing in standings]
    contenders.sort(key=lambda contender: (-contender.share, contender.price))

    verdict = _compare(contenders, by_money)
    sentences = [verdict.text, _describe_grading(contenders)]
    if any(len(standing.scores_by_question) > len(questions) for standing in standings):
        sentences.append(f"This counts only the {plural(len(questions), 'question')} graded in every column.")
    return verdict._replace(text=" ".join(sentences))


def _compare(ranked: Sequence[_Contender], by_money: bool) -> Verdict:
    """Return the verdict on contenders, of which the first is the leader."""
    leader, runner_up, *_ = ranked
    rivals = ranked[1:]
    question_count = len(leader.scores)
    unsure_count = sum(score.is_unsure for contender in ranked for score in contender.scores)
    unsure_answers = plural(unsure_count, "unsure answer")
    results = f"{_describe_result(leader)}, and {_describe_result(runner_up)}."
    if leader.share == 0 and not unsure_count:
        return Verdict("No answer was right. Check the expected answers, or raise the budget.")

    is_winner = all(significance.is_clearly_better(leader.worst_scores, rival.best_scores) for rival in rivals)
    is_open = unsure_count > 0 and not is_winner and _could_grading_matter(ranked)
    if question_count < significance.MIN_QUESTIONS:
        sentences = [
            f"No winner: {plural(question_count, 'question')} cannot settle it, which takes at least "
            f"{significance.MIN_QUESTIONS}. Add more. So far, {results}"
        ]
    elif is_winner:
        sentences = [f"Use {leader.title}: its lead is more than chance. {results}"]
        sentences.append(_advise_on_saving(ranked, by_money, winner=leader))
    elif is_open:
        sentences = [f"No winner yet. By the rule's best guesses, {results}"]
    else:
        sentences = [f"No winner. {results}", _describe_close_call(leader, rivals)]
        sentences.append(_advise_on_saving(ranked, by_money, winner=None))

    if is_open:
        sentences.append(f"The {unsure_answers} could change the winner, so grade by hand what the report lists first.")
    elif unsure_count:
        sentences.append(f"The {unsure_answers} cannot change this.")
    text = " ".join(sentence for sentence in sentences if sentence)
    return Verdict(text, winner=leader.standing.spec if is_winner else None)


def _could_grading_matter(ranked: Sequence[_Contender]) -> bool:
    """Tell whether some grading of the unsure answers would give another leader, or make the leader a winner."""
    leader, *rivals = ranked
    leaders_least = compute_pooled_share(leader.worst_scores)
    if any(compute_pooled_share(rival.best_scores) > leaders_least for rival in rivals):
        return True
    return all(significance.is_clearly_better(leader.best_scores, rival.worst_scores) for rival in rivals)


def _describe_close_call(leader: _Contender, rivals: Sequence[_Contender]) -> str:
    """Say how many more questions would make the lead significant, if wins and losses kept coming at the same rate."""
    rival = next(rival for rival in rivals if not significance.is_clearly_better(leader.scores, rival.scores))
    if leader.share == rival.share:
        return "They are level, so more questions like these may never part them."
    opening = f"The lead over {rival.title} could be chance."
    wins, losses = significance.count_wins(leader.scores, rival.scores)
    if wins <= losses:
        return f"{opening} It comes from a few questions, and {rival.title} does better on at least as many."
    growth_factor = significance.find_growth_factor(wins, losses)
    qualifier = "about" if growth_factor else "over"
    extra_questions = len(leader.scores) * ((growth_factor or significance.MAX_GROWTH_FACTOR) - 1)
    extra_count = math.ceil(round(extra_questions, 6))  # Without rounding, 18.000000001 would count as 19.
    return f"{opening} If the gap holds, {qualifier} {plural(extra_count, 'more question')} would settle it."


def _advise_on_saving(ranked: Sequence[_Contender], by_money: bool, winner: _Contender | None) -> str:
    """Recommend the cheapest column that cannot be much worse than any other, or else warn of the likeliest one."""
    warnings = {}
    for candidate in sorted(ranked, key=lambda contender: contender.price):
        if candidate is winner:
            break  # The rest cost more, and are worse.
        others = [other for other in ranked if other is not candidate]
        best_other = others[0]
        if not candidate.price or not candidate.share or best_other.price < _MIN_SAVING_FACTOR * candidate.price:
            continue
        factor = best_other.price / candidate.price
        saving = f"{factor:.1f} times as {'cheap' if by_money else 'fast'} as {best_other.title}"
        shortfall = max(significance.bound_shortfall(candidate.worst_scores, other.best_scores) for other in others)
        points = plural(max(math.ceil(100 * shortfall), 1), "percentage point")
        if shortfall <= _MAX_SHORTFALL:
            return (
                f"To save {'money' if by_money else 'time'}, use {candidate.title}: it is {saving}, "
                f"and with 95% confidence at most {points} worse."
            )
        warnings[candidate] = f"{candidate.title} is {saving}, but could be up to {points} worse."
    return next((warnings[contender] for contender in ranked if contender in warnings), "")


def _describe_result(contender: _Contender) -> str:
    standing = contender.standing
    right = sum(score.right for score in contender.scores)
    total = sum(score.total for score in contender.scores)
    if standing.fields:
        score_text = f"got {right:,.0f} of {total:,} fields right"
    elif all(score.share in (0, 1) for score in contender.scores):
        score_text = f"got {right:,.0f} of {total:,} right"
    else:
        score_text = f"scored {contender.share:.0%}"
    description = f"{standing.title} {score_text}"
    if standing.seconds is not None:
        description += f" at {standing.seconds:.1f} s an answer"
    if standing.cost_per_thousand is not None:
        description += f" and {format_money(standing.cost_per_thousand)} a thousand"
    return description


def _describe_grading(contenders: Sequence[_Contender]) -> str:
    scores = [score for contender in contenders for score in contender.scores]
    answered = [score for score in scores if score.grader]
    by_hand_count = sum(score.grader == "person" for score in answered)
    metric = contenders[0].standing.metric
    method = f"by {METRICS[metric].title}" if metric else "by rule"
    if by_hand_count == len(answered):
        sentence = "The answers were graded by hand."
    elif by_hand_count:
        sentence = f"The answers were graded {method} against the expected ones, and {by_hand_count:,} by hand."
    else:
        sentence = f"The answers were graded {method} against the expected ones, and none by hand."
    if len(answered) < len(scores):
        unable_cells = plural(len(scores) - len(answered), "cell")
        sentence += f" What a model could not do counts as wrong, in {unable_cells}."
    return sentence


def _describe_open_score(standing: Standing) -> str:
    """Say how far a lone column's score depends on its unsure answers, or return "" if it has none."""
    if not standing.unsure:
        return ""
    contender = _Contender.from_standing(standing, list(standing.scores_by_question), by_money=False)
    least = compute_pooled_share(contender.worst_scores)
    most = compute_pooled_share(contender.best_scores)
    return (
        f"With {plural(standing.unsure, 'unsure answer')}, the score of {standing.title} lies between {least:.0%} and "
        f"{most:.0%}. To settle it, grade by hand what the report lists first."
    )
