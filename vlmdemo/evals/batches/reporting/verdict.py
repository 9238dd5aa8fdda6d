"""Which column to use, as far as a set of questions can tell."""

import math
from collections.abc import Sequence
from statistics import fmean

from vlmdemo.core.units import plural, show_money
from vlmdemo.evals.batches.reporting.standings import Standing

_CHEAPER = 1.1  # a smaller gap in time is within the noise of one run
_MOST_GROWTH = 200


def build_verdict(standings: Sequence[Standing]) -> str:
    if waiting := [error for each in standings for error in each.waiting]:
        return (
            f"The verdict waits: {plural(len(waiting), 'cell')} failed through no fault of the model's. "
            f"Mend that, and run the batch again. The first: {waiting[0]}"
        )
    timed = sorted((each for each in standings if each.seconds), key=lambda each: each.seconds or 0)
    if len(timed) < 2:
        return ""
    if not any(each.right for each in timed):
        return f"Nothing was expected or graded, so there are no scores. The fastest was {timed[0].title}."
    shared = [question for question in timed[0].right if all(question in each.right for each in timed)]
    if not shared or any(each.cells != timed[0].cells for each in standings):
        return "The columns have not all answered, or been graded on, the same questions yet."
    partly = any(len(each.right) > len(shared) for each in timed)
    timed = [each._replace(right={question: each.right[question] for question in shared}) for each in timed]
    return (f"On the {plural(len(shared), 'question')} graded in every column: " if partly else "") + _choice(timed)


def _choice(timed: Sequence[Standing]) -> str:
    """They come fastest first, and have the same questions. Money decides only where all of them cost some."""
    priced = all(each.cost for each in timed)

    def price(each: Standing) -> float:
        return (each.cost if priced else each.seconds) or 0

    def at(each: Standing) -> str:
        money = "" if each.cost is None else f" and {show_money(each.cost)} a thousand"
        return f"with {_tally(each)} at {each.seconds:.1f} s an answer{money}"

    timed = sorted(timed, key=price)
    best = max(timed, key=_mean)
    if not _mean(best):
        return "No answer was right. Check the expected answers, or raise the budget."
    words = f"Best on this set: {best.title}, {at(best)}."
    close = [each for each in timed if each is not best and not _is_lead(*_wins_and_losses(best, each))]
    if not close:
        return f"{words} Its lead is more than chance."
    rival, gain = close[0], price(best) / price(close[0])
    if gain >= _CHEAPER:
        saving = f"{gain:.1f} times as {'cheap' if priced else 'fast'}"
        words += f" The cheapest that this set cannot tell from it is {rival.title}, {at(rival)}: {saving}."
    else:
        rival = max(close, key=_mean)
        words += f" Nothing cheaper comes close. This set cannot tell it from {rival.title}, with {_tally(rival)}."
    return f"{words} {_to_settle(best, rival)}"


def _mean(each: Standing) -> float:
    return fmean(each.right.values())


def _tally(each: Standing) -> str:
    if set(each.right.values()) <= {0, 1} and not each.fields:
        return f"{sum(each.right.values()):.0f} of {len(each.right)} right"
    return (
        f"{_mean(each):.0%} of the fields right" if each.fields and not each.graded else f"a score of {_mean(each):.0%}"
    )


def _wins_and_losses(one: Standing, other: Standing) -> tuple[int, int]:
    gaps = [right - other.right[question] for question, right in one.right.items()]
    return sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)


def _is_lead(wins: float, losses: float) -> bool:
    """A two-sided sign test at 5%, over the questions on which they differ."""
    count, behind = round(wins + losses), round(losses)
    if count > 1000:
        return wins - losses - 1 > 1.96 * math.sqrt(count)
    return wins > losses and 40 * sum(math.comb(count, each) for each in range(behind + 1)) < 2**count


def _to_settle(best: Standing, rival: Standing) -> str:
    (wins, losses), count = _wins_and_losses(best, rival), len(best.right)
    if wins <= losses:
        return "They are level, so more questions like these may never part them."
    growths = (1 + step / 10 for step in range(1, 10 * _MOST_GROWTH))
    growth = next((each for each in growths if _is_lead(wins * each, losses * each)), None)
    more = math.ceil(round(count * ((growth or _MOST_GROWTH) - 1), 6))
    return f"If the gap holds, {'about' if growth else 'over'} {plural(more, 'more question')} would settle it."
