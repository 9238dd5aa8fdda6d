import math
import random

import pytest

from vlmdemo.evals.arena.ratings import compute_ratings


def vote(models, winner, outcome="better"):
    made = {"precision": "float32", "budget": 64, "pruning": 0, "temperature": 0, "top_p": 1}
    return {"columns": [made | {"model": model} for model in models], "winner": winner, "outcome": outcome}


def test_many_votes_give_the_odds():
    best, other = compute_ratings([vote("ab", 0)] * 7500 + [vote("ba", 0)] * 2500)
    assert best.rating - other.rating == pytest.approx(400 * math.log10(3), abs=0.5)
    assert best.name[0] == "a"
    assert best.rank == 1
    assert other.rank == 2
    assert best.wins == 7500
    assert best.votes == 10_000


def test_a_few_votes_decide_nothing():
    best, other = compute_ratings([vote("ab", 0)] * 2)
    assert best.rating > other.rating
    assert best.margin > 200
    assert best.rank == 1
    assert other.rank == 1


def test_ties_level_and_losers_are_not_compared():
    found = compute_ratings([vote("abc", 0)] * 5 + [vote("bc", None, "tie"), vote("bc", None, "all_bad")])
    assert found[1].rating == pytest.approx(found[2].rating)
    assert found[1].votes == 7
    assert found[1].wins == 0
    assert found[1].ties == 1
    assert found[1].all_bad == 1


def test_groups_that_never_met_are_not_ranked_against_each_other():
    found = compute_ratings([vote("ab", 0), vote("ab", 1), vote("cd", 0), vote("cd", 1)] * 200)
    assert all(each.margin > 200 and each.rank == 1 for each in found)


def test_the_intervals_hold_the_truth_as_often_as_they_claim():
    draws, truth, held = random.Random(0), {"a": 1120, "b": 1000, "c": 880}, []
    for _ in range(200):
        pairs = [draws.sample("abc", 2) for _ in range(30)]
        votes = [vote((a, b), int(draws.random() > 1 / (1 + 10 ** ((truth[b] - truth[a]) / 400)))) for a, b in pairs]
        held += [abs(each.rating - truth[each.name[0]]) <= each.margin for each in compute_ratings(votes)]
    assert 0.93 <= sum(held) / len(held) <= 0.99


def test_the_released_budget_is_named_as_the_page_names_it():
    blind_vote = vote("ab", 0)
    blind_vote["columns"][0]["budget"] = "released"
    names = [rating.name for rating in compute_ratings([blind_vote])]
    assert names == ["a, float32, full detail", "b, float32, budget 64"]
