"""Which verdict leads when a batch has several, and what it offers when it has none."""

import json
import re
from pathlib import Path

import pytest

import vlmdemo
from tests.support import noise
from vlmdemo.api import python as api
from vlmdemo.engine.engine import Engine
from vlmdemo.evals.batches.grading import render_current_summary, store_grades
from vlmdemo.evals.batches.preferences.voting import read_voting_state, store_votes
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import ResultsFolder

ANSWERS = {"alpha": "A tabby cat.", "beta": "A dog.", "gamma": "A cow."}
FOLDER = ResultsFolder(Path("out"))


def write_reply(body):
    """Return a column's fixed answer, or the choice of a judge that prefers cats."""
    if body["model"] in ANSWERS:
        return ANSWERS[body["model"]]
    prompt = "".join(part.get("text", "") for part in body["messages"][-1]["content"])
    has_cat = tuple("cat" in text for text in re.findall(r"(?m)^(?:First|Second) answer: (.*)$", prompt))
    choice = {(True, False): "first", (False, True): "second"}.get(has_cat, "tie")
    return json.dumps({"reason": "It has the cat.", "choice": choice})


@pytest.fixture
def run(fake_server, fake_hub, listing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed in range(12):
        noise((32, 32), seed).save(f"in/{seed}.png")
    fake_server.write_reply = write_reply
    fake_server.models = [*ANSWERS, "umpire"]
    settings = listing(*(fake_server.entry(f"{name}-7b", name=name, served_as=name) for name in fake_server.models))
    engine = Engine(settings)
    monkeypatch.setattr(api, "_get_settings", lambda: settings)
    monkeypatch.setattr(api, "_get_engine", lambda: engine)

    def run(source="in", columns=("alpha", "beta"), judge="umpire", **arguments):
        return vlmdemo.batch(source, out="out", columns=columns, judge=judge, **arguments)

    return run


def list_offers(folder):
    return re.findall(r'class="offer"><button[^>]* data-offer="(\w+)"', render_current_summary(folder))


def vote_for(column, result, folder, limit=12):
    ids = {make_answer_id(line) for line in result["results"] if line["column"] == column}
    for _ in range(limit):
        state = read_voting_state(folder)
        if state.ranking.is_settled:
            break
        left, right = state.next_pairs[0]
        store_votes(folder, [{"left": left, "right": right, "outcome": "left" if left in ids else "right"}])
    return read_voting_state(folder).vote_count


def test_a_batch_without_labels_offers_three_ways_even_after_a_grade(run):
    result = run(judge=None)
    assert (result["winner"], result["judge"]) == (None, None)
    assert [(column["wins"], column["agreement"]) for column in result["columns"]] == [(None, None)] * 2
    assert list_offers(FOLDER) == ["vote", "judge", "reference"]
    store_grades(FOLDER, {make_answer_id(result["results"][0]): {"right": True}})
    assert list_offers(FOLDER) == ["vote", "judge", "reference"]

    vote_for("beta", result, FOLDER)
    assert run(judge=None)["winner"] == "beta"


def test_settled_votes_lead_the_judge_and_agreement_and_outlive_a_rerun(run):
    result = run(reference="beta")
    assert result["winner"] == "alpha"
    assert result["verdict"].startswith("By the judge's votes, use alpha.")
    assert list_offers(FOLDER) == ["vote"]

    vote_for("beta", result, FOLDER, limit=1)
    result = run(reference="beta")
    assert result["winner"] == "alpha"
    assert [column["wins"] for column in result["columns"]] == [0, 1]

    vote_count = vote_for("beta", result, FOLDER)
    summary = render_current_summary(FOLDER)
    result = run(reference="beta")
    assert result["winner"] == "beta"
    assert [column["wins"] for column in result["columns"]] == [0, vote_count]
    assert summary.startswith('<div class="headline"><header><h1 dir="auto">By blind votes, use beta.</h1>')
    assert f"Graded by {vote_count} blind votes; by the judge " in summary
    assert "; by agreement with the reference column, beta<" in summary
    assert summary in Path(result["report"]).read_text(encoding="utf-8")


def test_labels_decide_whatever_the_votes_say(run):
    rows = "".join(f"in/{seed}.png,What animal is it?,cow\n" for seed in range(12))
    Path("labels.csv").write_text(f"file,prompt,expected\n{rows}")
    arguments = {"source": "labels.csv", "columns": ("beta", "gamma"), "judge": None}
    vote_for("beta", run(**arguments), FOLDER)
    result = run(**arguments)
    assert result["winner"] == "gamma"
    assert "By blind votes, use beta." in result["verdict"]


def test_the_terminal_gives_the_judges_calls_before_its_verdict(batch):
    batch.say_in_turn("A cat.", "A dog.", "A hen.", "A cow.")
    batch.say('{"reason": "It came first.", "choice": "first"}')
    batch.run("--prompt=What is it?", "--judge=far", "--criteria=Names it.", columns=("far", "far,seed=1"))
    assert batch.said.count("The judge, far, needs") == 1
    assert "is not trusted, and names no winner" in batch.said
    assert "--judge=far &#x27;--criteria=Names it.&#x27;" in batch.files()["report.html"].decode()


def test_settled_votes_are_not_followed_by_a_call_to_vote(run, fake_server, monkeypatch):
    monkeypatch.setitem(ANSWERS, "alpha", "A grey cat lies on a sofa beside a window. It has green eyes.")
    monkeypatch.setitem(ANSWERS, "beta", "A dog runs across a wide lawn in the sun. It has brown ears.")
    fake_server.write_reply = lambda body: ANSWERS.get(body["model"], "No idea.")
    result = run(reference="alpha")
    assert "No decision yet: free text takes blind votes" in result["verdict"]
    vote_for("beta", result, FOLDER)
    verdict = run(reference="alpha")["verdict"]
    assert verdict.startswith("By blind votes, use beta.") and "free text" in verdict and "not trusted" in verdict
    assert "No decision yet" not in verdict + render_current_summary(FOLDER)


def test_the_reference_comes_first_in_the_grid_alone(run):
    result = run(judge=None, reference="beta", limit=1)
    report = Path(result["report"]).read_text(encoding="utf-8")
    grid = json.loads(re.search(r'id="rows">(.*?)</script>', report)[1])
    assert grid["columns"] == ["beta", "alpha"]
    assert grid["rows"][0]["cells"][0]["agreement"]["label"] == "The reference"
    assert [line["column"] for line in result["results"]] == ["alpha", "beta"]


def test_a_batch_too_small_to_decide_says_so_and_then_names_its_leader(run):
    result = run(judge=None, limit=4)
    assert "too small for a winner, which takes at least 9 inputs" in render_current_summary(FOLDER)
    vote_for("beta", result, FOLDER)
    summary = render_current_summary(FOLDER)
    assert ">beta leads 4 to 0, but the votes are too few to settle it.</h1>" in summary
    assert not re.search(r"\byour?\b", summary, re.IGNORECASE)
    assert "--judge ID" not in summary.partition('<details class="without-page">')[0]
