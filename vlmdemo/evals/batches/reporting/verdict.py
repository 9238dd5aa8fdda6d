"""Writes a batch's *verdict*: what to do, the evidence for it, and how the answers were graded.

The *leader* is the column with the highest score. It is the *winner* only if its lead over every other column is more
than chance, however the unsure answers are graded. Any other column is recommended only with a bound on how much worse
it can be, and a bound that is too wide to act on is not stated. Pages that were converted to Markdown are judged in
`document_verdict`.

A verdict travels in the report to people who cannot grade or run anything. So it says what a decision still needs, and
gives no orders but which column to use.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.reporting import significance
from vlmdemo.evals.batches.reporting.document_verdict import judge_documents
from vlmdemo.evals.batches.reporting.significance import Scores
from vlmdemo.evals.batches.reporting.standings import QuestionKey, Standing, compute_pooled_share
from vlmdemo.evals.scoring.metrics import METRICS

_MIN_SAVING_FACTOR = 1.1  # A rival must be this much cheaper or faster to count. Less is within a run's noise.
_MAX_SHORTFALL = 0.1  # A column is recommended only if its score cannot be further below another's than this.


class Verdict(NamedTuple):
    """Three short texts, of which any may be empty. A line break in one begins a new paragraph."""

    advice: str = ""
    evidence: str = ""
    grading: str = ""
    winner: str | None = None  # The winning column's spec, or None if no column is shown to be the best.

    @property
    def text(self) -> str:
        return "\n".join(paragraph for paragraph in (self.advice, self.evidence, self.grading) if paragraph)

    def narrow_to(self, subject: str) -> "Verdict":
        """Return the verdict with what is undecided named, so that it does not contradict a decision beside it."""
        return self._replace(advice=self.advice.replace("No decision yet:", f"No decision yet {subject}:", 1))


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


class _Choice(NamedTuple):
    """The advice to use some columns that are shown to be nearly as good as any."""

    advice: str
    contenders: Sequence[_Contender]


def build_verdict(standings: Sequence[Standing]) -> Verdict:
    """Return the verdict, or what must happen before there is one."""
    obstacle = _find_obstacle(standings)
    on_documents = judge_documents(standings)
    if obstacle and on_documents:  # The pages that are done already show what each column loses.
        return Verdict(obstacle.advice, f"{obstacle.evidence}\n{on_documents.evidence}", on_documents.grading)
    if obstacle:
        return obstacle
    exclusions = [
        f"{standing.title} is left out, since it could not be asked: {standing.inability}"
        for standing in standings
        if standing.inability
    ]
    if exclusions and len(exclusions) == len(standings):
        return Verdict("No decision yet: no model in this batch can do the task.", _join(*exclusions))
    if on_documents:
        verdict = Verdict(*on_documents)
    else:
        verdict = _judge([standing for standing in standings if not standing.inability])
    return verdict._replace(evidence=_join(verdict.evidence, *exclusions))


def _find_obstacle(standings: Sequence[Standing]) -> Verdict | None:
    """Return what must happen before the columns can be compared, if anything must."""
    if not any(standing.is_scored for standing in standings):
        return None
    errors = [error for standing in standings for error in standing.unscored_errors]
    if errors:
        return Verdict(
            "No decision yet: the batch needs another run, once what failed is fixed.",
            f"{plural(len(errors), 'cell')} failed through no fault of the model's. The first error: {errors[0]}",
        )
    if len({standing.cell_count for standing in standings}) > 1:
        return Verdict(
            "No decision yet: the batch needs another run to finish.",
            "The columns have not all answered the same questions.",
        )
    if any(standing.counts_best_pages for standing in standings):
        return Verdict(
            "No decision yet: the batch needs another run, which asks about the whole document.",
            "These results put a question to each page of a document, and count the best page.",
        )
    return None


def _judge(standings: Sequence[Standing]) -> Verdict:
    """Return the verdict on the columns that could be asked."""
    if not any(standing.scores_by_question for standing in standings):
        if any(standing.is_conversion and standing.seconds is not None for standing in standings):
            return Verdict(
                "No decision yet: that takes grades by hand, or each document's true text in a .md or .txt beside it.",
                "No page had a reference, so there are no scores. A scan or a picture has no text of its own.",
            )
        timed = [standing for standing in standings if standing.seconds]
        if len(timed) < 2:
            return Verdict()
        fastest = min(timed, key=lambda standing: standing.seconds or 0)
        return Verdict(
            "No decision yet: that takes blind votes, a judge, a reference column, or a table of right answers.",
            f"Nothing was expected or graded, so there are no scores. The fastest was {fastest.title}.",
        )

    questions = [
        question
        for question in standings[0].scores_by_question
        if all(question in standing.scores_by_question for standing in standings)
    ]
    if not questions:
        return Verdict("No decision yet: no question has been graded in every column.")
    by_money = all(standing.cost_per_thousand for standing in standings)
    contenders = [_Contender.from_standing(standing, questions, by_money) for standing in standings]
    contenders.sort(key=lambda contender: (-contender.share, contender.price))

    if contenders[0].share == 0 and not _count_unsure(contenders):
        verdict = Verdict(
            "No decision yet: no answer was right.", "The expected answers may be wrong, or the budget too small."
        )
    elif len(contenders) == 1:
        verdict = _judge_alone(contenders[0])
    else:
        verdict = _compare(contenders, by_money)
    grading = _join(_describe_grading(contenders), verdict.grading)
    if any(len(standing.scores_by_question) > len(questions) for standing in standings):
        grading += f" This counts only the {plural(len(questions), 'question')} graded in every column."
    return verdict._replace(grading=grading)


def _judge_alone(contender: _Contender) -> Verdict:
    """Return the verdict on a batch's only column, which is the score to expect of it."""
    evidence = _describe_result(contender)
    if unsure_count := _count_unsure([contender]):
        least = compute_pooled_share(contender.worst_scores)
        most = compute_pooled_share(contender.best_scores)
        if most - least < 1:
            evidence += f" Grading will put its score between {least:.0%} and {most:.0%}."
        return Verdict(
            f"This score is provisional, with {plural(unsure_count, 'unsure answer')} still to be graded by hand.",
            evidence,
            "An unsure answer counts as the rule's best guess.",
        )
    score = contender.standing.score
    if score is None or len(contender.scores) < significance.MIN_QUESTIONS:
        return Verdict("There are too few questions to rely on this score.", evidence)
    return Verdict(
        f"Expect {contender.title} to score between {score.low:.0%} and {score.high:.0%} on questions like these.",
        f"{evidence} The range holds with 95% confidence.",
    )


def _compare(ranked: Sequence[_Contender], by_money: bool) -> Verdict:
    """Return the verdict on contenders, of which the first is the leader."""
    leader, *rivals = ranked
    beaten = [rival for rival in rivals if significance.is_clearly_better(leader.worst_scores, rival.best_scores)]
    is_winner = beaten == rivals
    unsure_count = _count_unsure(ranked)
    unsure_answers = plural(unsure_count, "unsure answer")
    is_open = unsure_count > 0 and not is_winner and _could_grading_matter(ranked)

    choice = None
    if len(leader.scores) < significance.MIN_QUESTIONS:
        advice = "No decision yet: more questions are needed."
        advice += f" So is grading by hand, since {unsure_answers} could change the winner." if is_open else ""
        reason = f"A winner needs at least {significance.MIN_QUESTIONS} questions, and far more in a close race."
    elif is_winner:
        choice = _choose_cheaper(ranked, by_money, winner=leader)
        advice = f"Use {leader.title} for the best score, or {choice.advice}" if choice else f"Use {leader.title}."
        reason = f"The lead of {leader.title} is more than chance."
    else:
        choice = _choose_cheaper(ranked, by_money, winner=None) or _choose_either(ranked)
        if is_open:
            advice = f"No decision yet: grading by hand is needed, since {unsure_answers} could change the winner."
            advice += f" Until then, use {choice.advice}" if choice else ""
            reason = "The report lists unsure answers first."
        else:
            advice = f"Use {choice.advice}" if choice else f"No decision yet: {_suggest_next_step(ranked)}."
            reason = _explain_close_call(leader, rivals)

    chosen = choice.contenders if choice else ()
    evidence = [_describe_result(contender) for contender in ranked if contender in (*ranked[:2], *chosen)]
    evidence.append(reason)
    if beaten and not is_winner:
        evidence.append(f"Clearly worse than {leader.title}: {'; '.join(rival.title for rival in beaten)}.")
    if choice:
        evidence.append("The limit in points holds with 95% confidence.")

    if not unsure_count:
        caveat = ""
    elif is_open:
        caveat = f"The scores use the rule's best guess for the {unsure_answers}."
    elif is_winner or choice:
        caveat = f"The advice holds with any grade for the {unsure_answers}."
    else:
        caveat = f"Grading the {unsure_answers} would not give a winner."
    return Verdict(advice, _join(*evidence), caveat, winner=leader.standing.spec if is_winner else None)


def _could_grading_matter(ranked: Sequence[_Contender]) -> bool:
    """Tell whether some grading of the unsure answers would give another leader, or make the leader a winner."""
    leader, *rivals = ranked
    leaders_least = compute_pooled_share(leader.worst_scores)
    if any(compute_pooled_share(rival.best_scores) > leaders_least for rival in rivals):
        return True
    return all(significance.is_clearly_better(leader.best_scores, rival.worst_scores) for rival in rivals)


def _choose_cheaper(ranked: Sequence[_Contender], by_money: bool, winner: _Contender | None) -> _Choice | None:
    """Return the cheapest column that cannot be much worse than any other, if it saves enough to matter."""
    for candidate in sorted(ranked, key=lambda contender: contender.price):
        if candidate is winner:
            break  # The rest cost more, and are worse.
        best_other = next(other for other in ranked if other is not candidate)
        if not candidate.price or best_other.price < _MIN_SAVING_FACTOR * candidate.price:
            continue
        shortfall = _bound_shortfall(candidate, ranked)
        if candidate.share and shortfall <= _MAX_SHORTFALL:
            percent = min(round(100 * (1 - candidate.price / best_other.price)), 99)
            saving = f"costs {percent}% less" if by_money else f"takes {percent}% less time"
            scope = " than the best" if len(ranked) > 2 else ""
            advice = (
                f"{candidate.title} to save {'money' if by_money else 'time'}: it {saving} than {best_other.title}, "
                f"and is at most {_format_points(shortfall)} worse{scope}."
            )
            return _Choice(advice, [candidate, best_other])
    return None


def _choose_either(ranked: Sequence[_Contender]) -> _Choice | None:
    """Return the two highest columns, if neither can be much worse than any other."""
    leader, runner_up, *rest = ranked
    shortfall = max(_bound_shortfall(leader, ranked), _bound_shortfall(runner_up, ranked))
    if not runner_up.share or shortfall > _MAX_SHORTFALL:
        return None
    advice = (
        f"either {leader.title} or {runner_up.title}: "
        f"each is at most {_format_points(shortfall)} worse than the {'best' if rest else 'other'}."
    )
    return _Choice(advice, [leader, runner_up])


def _bound_shortfall(candidate: _Contender, ranked: Sequence[_Contender]) -> float:
    """Return how far a column may be below the best of the others, however the unsure answers are graded."""
    others = [other for other in ranked if other is not candidate]
    return max(significance.bound_shortfall(candidate.worst_scores, other.best_scores) for other in others)


def _suggest_next_step(ranked: Sequence[_Contender]) -> str:
    """Say what would show each rival to be either worse than the leader or nearly as good."""
    leader, *rivals = ranked
    counts = [significance.count_questions_to_settle(leader.scores, rival.scores, _MAX_SHORTFALL) for rival in rivals]
    known_counts = [count for count in counts if count is not None]
    if len(known_counts) == len(counts):
        if max(known_counts):
            outcome = "show that either will do" if rivals[0].share == leader.share else "settle it"
            return f"about {plural(max(known_counts), 'more question')} would {outcome} if the scores hold"
        if unsure_count := _count_unsure(ranked):  # By the rule's best guesses, it is settled already.
            return f"the {plural(unsure_count, 'unsure answer')} must first be graded by hand"
    return "more questions are needed"


def _explain_close_call(leader: _Contender, rivals: Sequence[_Contender]) -> str:
    rival = next(rival for rival in rivals if not significance.is_clearly_better(leader.scores, rival.scores))
    if leader.share == rival.share:
        return "They are level."
    wins, losses = significance.count_wins(leader.scores, rival.scores)
    if wins <= losses:
        return f"The lead comes from a few questions, and {rival.title} does better on at least as many."
    return f"The lead over {rival.title} could be chance."


def _describe_result(contender: _Contender) -> str:
    standing = contender.standing
    right = sum(score.right for score in contender.scores)
    total = sum(score.total for score in contender.scores)
    if standing.fields:
        unit = "fields and plain answers" if standing.has_plain_answers else "fields"
        score_text = f"got {right:,.0f} of {total:,} {unit} right ({contender.share:.0%})"
    elif all(score.share in (0, 1) for score in contender.scores):
        score_text = f"got {right:,.0f} of {total:,} right ({contender.share:.0%})"
    else:
        score_text = f"scored {contender.share:.0%} on {plural(len(contender.scores), 'question')}"
    description = f"{standing.title} {score_text}"
    if standing.seconds is not None:
        description += f" at {standing.seconds:.2f} s an answer"
    if standing.cost_per_thousand is not None:
        description += f" and {format_money(standing.cost_per_thousand)} for 1,000 answers"
    return f"{description}."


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
    if judged_count := sum(score.grader == "judge" for score in answered):
        sentence += f" The judge graded {judged_count:,} that the rule was unsure of."
    if len(answered) < len(scores):
        unable_cells = plural(len(scores) - len(answered), "cell")
        sentence += f" What a model could not do counts as wrong, in {unable_cells}."
    return sentence


def _count_unsure(contenders: Sequence[_Contender]) -> int:
    return sum(score.is_unsure for contender in contenders for score in contender.scores)


def _format_points(shortfall: float) -> str:
    return plural(max(math.ceil(100 * shortfall), 1), "percentage point")


def _join(*sentences: str) -> str:
    return " ".join(sentence for sentence in sentences if sentence)
