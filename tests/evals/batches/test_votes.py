"""Votes on pairs of answers are stored or refused, follow the same answers, and name a winner only if there is one."""

import errno
import os
import shutil
from collections import Counter
from pathlib import Path
from statistics import median

import pytest

from scripts.simulate_votes import Scenario, simulate
from tests.support import DATA, noise
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.preferences.ranking import Preference, rank_columns
from vlmdemo.evals.batches.preferences.voting import read_preferences, read_voting_state, store_votes
from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import ResultsFolder

COLUMNS = "far", "far,temperature=0.5"
TEXTS = "One.", "Two.", "Three.", "Four."


@pytest.fixture
def folder(tmp_path):
    return ResultsFolder(tmp_path)


def write_answers(folder, texts_by_column, prompt_count=1):
    """Store each column's answers, where None is a failure, and return the lines by answer id."""
    lines = [
        {
            "version": 2,
            "key": f"{column}{index}",
            "file": f"{index // prompt_count}.png",
            "prompt": f"Prompt {index % prompt_count}",
            "column": column,
            **({"error": "No."} if text is None else {"text": text}),
        }
        for column, texts in texts_by_column.items()
        for index, text in enumerate(texts)
    ]
    folder.rewrite("results.jsonl", lines)
    return {make_answer_id(line): line for line in lines if "text" in line}


def vote(folder, pair, outcome="left"):
    return store_votes(folder, [{"left": pair.left, "right": pair.right, "outcome": outcome}])


def vote_once(folder):
    return vote(folder, read_voting_state(folder).next_pairs[0])


def vote_for_a(folder, lines, until=lambda state: state.ranking.is_settled):
    """Prefer the answer "A" wherever it is shown. Return the last state, and the two lines of each pair shown."""
    state, shown = read_voting_state(folder), []
    while not until(state):
        pair = state.next_pairs[0]
        left, right = lines[pair.left], lines[pair.right]
        shown.append((left, right))
        state = vote(folder, pair, "left" if left["text"] == "A" else "right" if right["text"] == "A" else "tie")
    return state, shown


def ask(number, prompt=0):
    return QuestionKey((f"{number}.png",), None, None, str(prompt))


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("3 equal", (1, 1, 1), 40, input_count=40),
        Scenario("2 equal above a weak third", (4, 4, 1), 40, input_count=60),
        Scenario("dependent votes", (1, 1), 60, input_count=12, prompt_count=5),
    ],
    ids=lambda scenario: scenario.name,
)
def test_equal_columns_seldom_get_a_winner(scenario):
    runs = simulate(scenario)
    assert sum(bool(run.ranking.winner) for run in runs) <= 0.05 * len(runs)


def test_the_exact_chance_that_one_of_two_equal_columns_wins_is_at_most_5_percent():
    # The rate is too near 5% for a quick simulation to tell, so this adds up every sequence of votes.
    chances_by_wins, false_winner_chance = {0: 1.0}, 0
    for vote_count in range(1, 101):
        following = Counter()
        for wins, chance in chances_by_wins.items():
            following.update({wins: chance / 2, wins + 1: chance / 2})
        chances_by_wins = {}
        for wins, chance in following.items():
            votes = [Preference(ask(n), "a", "b", "first" if n < wins else "second") for n in range(vote_count)]
            ranking = rank_columns("ab", votes)
            if ranking.winner:
                false_winner_chance += chance
            elif not ranking.is_settled:
                chances_by_wins[wins] = chance
    assert 0.01 < false_winner_chance <= 0.05


def test_a_preference_of_70_to_30_is_found_in_few_votes():
    runs = simulate(Scenario("70:30", (7, 3), 100))
    assert sum(run.ranking.winner == "column-0" for run in runs) >= 95
    assert median(run.vote_count for run in runs) <= 55


def test_many_votes_on_one_input_name_no_winner():
    ranking = rank_columns("ab", [Preference(ask(0, prompt), "a", "b", "first") for prompt in range(100)])
    assert (ranking.winner, ranking.rows[0].wins) == (None, 100)
    assert ranking.rows[0].interval[0] < 1000


def test_winning_only_each_first_prompt_is_not_winning():
    outcomes = "first", "second", "second", "second", "second"
    votes = [Preference(ask(n, prompt), "a", "b", outcomes[prompt]) for prompt in range(5) for n in range(40)]
    assert rank_columns("ab", votes).winner == "b"


def test_ties_and_circles_end_without_a_winner():
    assert rank_columns("ab", [Preference(ask(n), "a", "b", "both_bad") for n in range(30)]).conclusion == "close"
    circle = [Preference(ask(n), *pair, "first") for n in range(15) for pair in ("ab", "bc", "ca")]
    assert rank_columns("abc", circle)[1:3] == (None, "circle")


def test_a_winner_is_named_with_how_many_answers_were_identical(folder):
    lines = write_answers(folder, {"a": ["A"] * 100, "b": ["B"] * 20 + ["A\n"] * 79 + [None], "broken": [None] * 100})
    state, shown = vote_for_a(folder, lines)
    assert (state.ranking.winner, state.identical_count, state.remaining_count) == ("a", 79, 20 - len(shown))
    assert "identical to the other in 79 of 99 pairs" in state.message
    assert {left["text"] for left, _ in shown} == {"A", "B"}


def test_every_input_is_shown_before_any_is_shown_again(folder):
    lines = write_answers(folder, {"a": ["A"] * 12, "b": ["B"] * 12}, prompt_count=3)
    state, shown = vote_for_a(folder, lines)
    assert len({left["file"] for left, _ in shown[:4]}) == 4
    assert (len(shown), state.ranking.conclusion, state.next_pairs) == (12, "no_pairs", [])


def test_the_same_two_texts_are_shown_once_and_count_for_each_column_that_gave_them(folder):
    lines = write_answers(folder, {"a": ["A"] * 15, "b": ["B"] * 15, "c": ["B"] * 15})
    state, shown = vote_for_a(folder, lines, until=lambda state: not state.next_pairs)
    assert (len(shown), state.ranking.winner, state.remaining_count) == (15, "a", 0)


@pytest.mark.parametrize("texts_by_column", [{}, {"a": ["A"]}, {"a": ["A"], "b": ["A"]}])
def test_a_batch_may_have_nothing_to_vote_on(folder, texts_by_column):
    write_answers(folder, texts_by_column)
    state = read_voting_state(folder)
    assert (state.ranking.is_settled, state.ranking.winner, state.next_pairs) == (True, None, [])


def test_a_vote_sent_twice_counts_once_and_can_be_taken_back(folder):
    write_answers(folder, {"a": "AAA", "b": "BBB"})
    before = read_voting_state(folder)
    pair = before.next_pairs[0]
    once = vote(folder, pair)
    assert (once.vote_count, once.next_pairs) == (1, before.next_pairs[1:])
    assert vote(folder, pair) == once
    assert vote(folder, pair, None) == before


def test_bad_votes_are_refused_and_the_others_stored(folder):
    a0, _, b0, b1 = write_answers(folder, {"a": "AA", "b": "BB"})
    good = {"left": a0, "right": b0, "outcome": "tie"}
    bad = [good | {"right": b1}, good | {"right": a0}, good | {"left": "gone"}, good | {"outcome": []}, {}, None]
    state = store_votes(folder, [*bad, good])
    assert (state.vote_count, len(state.refused)) == (1, len(bad))


def test_the_first_format_is_read_whole(folder):
    write_answers(folder, {"a": "AAAAA", "b": "BBBBB"})
    shutil.copy(DATA / "formats/1/votes.jsonl", folder.path)
    assert [preference.outcome for preference in read_preferences(folder)] == ["first", "second", "tie", "both_bad"]


@pytest.mark.parametrize("torn", [b'{"vers', b'{"version": 1, "left": {"key": "a\0\0'])
def test_a_torn_line_loses_no_other_vote(folder, torn):
    write_answers(folder, {"a": "AA", "b": "BB"})
    (folder.path / "votes.jsonl").write_bytes(torn)
    vote_once(folder)
    assert read_voting_state(folder).vote_count == 1


@pytest.mark.parametrize(("content", "reason"), [('{"mine": 1}\n', "not written by"), ('{"version": 2}\n', "newer")])
def test_a_foreign_or_newer_file_is_left_alone(folder, content, reason):
    write_answers(folder, {"a": "A", "b": "B"})
    pair = read_voting_state(folder).next_pairs[0]
    (folder.path / "votes.jsonl").write_text(content)
    with pytest.raises(UserError, match=reason):
        vote(folder, pair)
    assert (folder.path / "votes.jsonl").read_text() == content


def test_a_full_disk_stores_nothing_and_says_so(folder, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_answers(folder, {"a": "AA", "b": "BB"})
    vote_once(folder)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match="No space left"):
        vote_once(folder)
    assert read_voting_state(folder).vote_count == 1


def test_a_vote_does_not_read_the_results_again(folder, monkeypatch):
    write_answers(folder, {"a": "AA", "b": "BB"})
    read_voting_state(folder)
    monkeypatch.delattr(ResultsFolder, "iter_lines")
    assert vote_once(folder).vote_count == 1


@pytest.mark.parametrize(
    ("flags", "columns"), [([], COLUMNS), (["--max-new-tokens=99"], COLUMNS), ([], ("far", "far,temperature=0.7"))]
)
def test_votes_follow_the_same_answers_through_a_rerun(batch, flags, columns):
    folder = ResultsFolder(Path("out"))
    batch.say_in_turn(*TEXTS)
    batch.run(columns=COLUMNS)
    vote_once(folder)
    vote_once(folder)
    second_column = [line["text"] for line in batch.lines() if line["column"] == COLUMNS[1]]
    batch.say_in_turn(*(TEXTS if flags else second_column))
    batch.run(*flags, columns=columns)
    state = read_voting_state(folder)
    assert (state.vote_count, state.outdated_count) == (2, 0)


@pytest.mark.parametrize("change", ["answer", "picture"])
def test_a_vote_stops_counting_when_its_answer_or_picture_changes(batch, change):
    folder = ResultsFolder(Path("out"))
    batch.say_in_turn(*TEXTS)
    batch.run(columns=COLUMNS)
    vote_once(folder)
    vote_once(folder)
    if change == "picture":
        noise((32, 32), 7).save("in/a.png")
    batch.say_in_turn("Other." if change == "answer" else TEXTS[0], *TEXTS[1:])
    batch.run("--max-new-tokens=99", columns=COLUMNS)
    state = read_voting_state(folder)
    assert (state.vote_count, state.outdated_count, len(state.next_pairs)) == (1, 1, 1)


@pytest.mark.parametrize(("columns", "input_count", "pair_count"), [("ab", 9, 9), ("abc", 10, 20)])
def test_the_least_numbers_that_are_promised_do_give_a_winner(folder, columns, input_count, pair_count):
    def write(count):
        return write_answers(folder, {column: [column.upper()] * count for column in columns})

    lines = write(input_count - 1)
    assert f"at least {input_count} inputs whose answers differ" in read_voting_state(folder).size_warning
    state, _ = vote_for_a(folder, lines, until=lambda state: not state.next_pairs)
    assert (state.ranking.winner, state.ranking.leader.spec) == (None, "a")
    assert f"at least {len(columns) - 1} more pair" in state.message
    state, _ = vote_for_a(folder, write(input_count))
    assert (state.ranking.winner, state.ranking.leader.wins, state.size_warning) == ("a", pair_count, "")
