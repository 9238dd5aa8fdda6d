"""Draws the conclusions from a folder's judgements: whether to trust the judge, the ranking, and the new scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from vlmdemo.evals.batches.judging.checks import Checks, JudgedPair, check_judge, collect_judged_pairs, read_grade
from vlmdemo.evals.batches.preferences.ranking import Preference, Ranking, rank_columns
from vlmdemo.evals.batches.preferences.voting import read_preferences
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.judgements import Docket, JudgementStore, read_docket
from vlmdemo.evals.batches.storage.results import Line, ResultsFolder, has_answer, is_unsure

_DECIMALS = 4


@dataclass(frozen=True)
class JudgeReport:
    docket: Docket
    pairs: list[JudgedPair]  # Those that lack no judgement, with the controls.
    checks: Checks
    ranking: Ranking | None  # None with labels. It has no winner unless the judge is trusted.
    calls: list[float | None]  # The cost of each call for the docket's pairs, even if its reply was unreadable.

    @property
    def trusted(self) -> bool:
        return not self.checks.failures

    @property
    def winner(self) -> str | None:
        return self.ranking.winner if self.ranking else None

    @cached_property
    def rulings(self) -> dict[str, dict[str, bool]]:
        """Whether each unsure answer is right, by its id and then its field or "". An untrusted judge has none."""
        rulings: dict[str, dict[str, bool]] = {}
        for judged in self.pairs:
            is_right = read_grade(judged)
            if self.trusted and judged.pair.kind == "unsure" and is_right is not None:
                rulings.setdefault(judged.pair.answer_id, {})[judged.pair.field] = is_right
        return rulings

    @property
    def cost(self) -> float | None:
        costs = [cost for cost in self.calls if cost is not None]
        return sum(costs) if costs else None

    def to_record(self) -> dict[str, Any]:
        """Return the report as `vlmdemo.batch()` gives it. A share is from 0 to 1, or None if it was not measured."""
        checks = self.checks
        return {
            "model": self.docket.judge,
            "criteria": self.docket.criteria,
            "trusted": self.trusted,
            "failures": list(checks.failures),
            "winner": self.winner,
            "is_contestant": bool(self.docket.own_columns),
            "pairs": checks.judged.part,
            "unjudged": checks.judged.total - checks.judged.part,
            "error": self.docket.error or None,
            "consistency": checks.consistent.fraction,
            "prefers_longer": checks.longer.fraction,
            "prefers_padded": checks.padded.fraction,
            "right_on_controls": checks.known.fraction,
            "agrees_with_votes": checks.votes.fraction,
            "graded": len(self.rulings),
            "calls": len(self.calls),
            "cost": self.cost,
        }

    def apply(self, line: Line) -> Line:
        """Return a line as the rule scored it, with the judge's rulings on what the rule was unsure of.

        Its `judged` keeps the rule's best guess as `by_rule`. A person's grade is applied afterwards, and so overrides.
        """
        rulings = self.rulings.get(make_answer_id(line)) if has_answer(line) and is_unsure(line) else None
        if not rulings:
            return line
        line = line | {"judged": {"judge": self.docket.judge, "by_rule": line["correct"]}}
        if "" in rulings:
            return line | {"correct": int(rulings[""]), "unsure": False, "rule": "judge"}
        fields = [
            field | {"right": rulings[field["name"]], "unsure": False, "judged": True}
            if field["name"] in rulings
            else field
            for field in line["field_scores"]
        ]
        return line | {
            "field_scores": fields,
            "correct": round(fmean(field["right"] for field in fields), _DECIMALS),
            "unsure": any(field.get("unsure") for field in fields),
            "given": f"{sum(field['right'] for field in fields)} of {len(fields)} right",
        }


def read_judge_report(folder: ResultsFolder) -> JudgeReport | None:
    """Return what the last run's judge came to, checked against the votes so far. None if that run had no judge."""
    docket = read_docket(folder)
    if docket is None:
        return None
    store = JudgementStore(folder)
    pairs = collect_judged_pairs(docket, store.by_key)
    keys = dict.fromkeys(key for pair in docket.pairs for key in pair.keys)
    calls = [cost for key in keys for cost in store.costs_by_key.get(key, ())]
    if docket.has_labels:
        return JudgeReport(docket, pairs, check_judge(docket, pairs, votes=()), ranking=None, calls=calls)
    checks = check_judge(docket, pairs, read_preferences(folder))
    ranking = rank_columns(docket.columns, _list_preferences(pairs))
    if checks.failures:
        ranking = ranking._replace(winner=None, conclusion="open")
    return JudgeReport(docket, pairs, checks, ranking, calls)


def _list_preferences(pairs: Iterable[JudgedPair]) -> list[Preference]:
    """Return the judge's votes. A pair on which the two orders disagree is a tie."""
    preferences = []
    for judged in pairs:
        if judged.pair.kind == "columns":
            first, second = judged.pair.columns
            outcome = judged.outcome
            preferences.append(
                Preference(judged.pair.question, first, second, "tie" if outcome == "split" else outcome)
            )
    return preferences
