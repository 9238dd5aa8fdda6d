"""Which stored answers a batch takes, and which it asks for again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import DATA, write_settings
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reading.file_lookup import make_upload_finder
from vlmdemo.evals.batches.storage.results import ResultsFolder

TWINS = "far", "far,temperature=0"  # which come to the same settings


def texts(batch, name="results.jsonl"):
    return [line.get("text") for line in batch.lines(name)]


def report_weights(server, root):
    """Have the server say, as vLLM does, which weights are behind its model's name."""

    class Handler(server.RequestHandlerClass):
        def do_GET(self):
            self._reply(200, {}, {"data": [{"id": "served", "root": root, "created": len(server.bodies)}]})

    server.RequestHandlerClass = Handler


def store_as_the_first_release_did(batch):
    lines = [{name: line[name] for name in line if name not in ("served_model", "sha256")} for line in batch.lines()]
    Path("out/results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_another_model_behind_the_address_is_asked_again(batch):
    batch.run()
    batch.server.models = ["other"]
    batch.say("A dog.")
    batch.run()
    assert texts(batch) == ["A dog."] * 2
    assert texts(batch, "earlier.jsonl") == ["A cat."] * 2


def test_answers_go_by_the_weights_behind_the_name(batch):
    for root, text in (("/runs/1/final", "One."), ("/runs/2/final", "Two."), ("/runs/1/final", "Never asked.")):
        report_weights(batch.server, root)
        batch.say(text)
        batch.run()
    assert batch.asked == 4
    assert texts(batch) == ["One."] * 2
    assert b"/runs" not in batch.files()["results.jsonl"]


def test_a_further_model_on_the_server_changes_nothing(batch):
    batch.run()
    batch.server.models = ["other", "served"]
    batch.run()
    assert batch.asked == 2


def test_answers_that_name_no_served_model_resume_and_then_notice_a_change(batch):
    report_weights(batch.server, "maker/one")
    batch.run()
    store_as_the_first_release_did(batch)
    batch.run()
    assert batch.asked == 2
    report_weights(batch.server, "maker/two")
    batch.run()
    assert batch.asked == 4


def test_answers_that_name_no_served_model_are_not_taken_for_another_models(batch):
    batch.run()
    store_as_the_first_release_did(batch)
    batch.server.models = ["other"]
    batch.run()
    assert batch.asked == 4


def test_a_server_that_is_down_keeps_the_answers_of_its_last_model(batch):
    batch.run()
    batch.server.models = ["other"]
    batch.say("A dog.")
    batch.run()
    batch.server.close()
    assert batch.run() == 0
    assert texts(batch) == ["A dog."] * 2


def test_a_model_that_cannot_be_found_keeps_its_answers(batch):
    batch.run()
    before = batch.lines()
    Path("listed.toml").write_text("")
    assert batch.run() == 0
    assert batch.lines() == before
    assert "far is neither a folder here nor a hub id" in batch.said


def test_a_model_that_cannot_be_found_keeps_no_answer_to_another_question(batch):
    batch.run()
    Path("listed.toml").write_text("")
    shutil.copy("in/a.png", "in/b.png")
    assert batch.run() == 1
    assert texts(batch) == ["A cat.", None]
    assert batch.run("--system=Be brief.") == 1
    assert texts(batch) == [None, None]
    assert texts(batch, "earlier.jsonl") == ["A cat."] * 2


def test_columns_with_the_same_settings_keep_their_own_answers(batch):
    batch.say_in_turn("One.", "Two.", "Three.", "Four.")
    batch.run(columns=TWINS)
    first = batch.lines()
    assert len({line["key"] for line in first}) == 2
    assert len(set(texts(batch))) == 4
    batch.run(columns=TWINS)
    assert batch.lines() == first
    batch.run(columns=TWINS[1:])
    batch.run(columns=TWINS)
    assert batch.lines() == first


def test_a_column_that_is_spelt_differently_keeps_its_answers(batch):
    batch.run(columns=TWINS[:1])
    batch.run(columns=TWINS[1:])
    assert batch.asked == 2


@pytest.mark.parametrize("row", ["two_pages.pdf,3", "a.png,2", "gone.png,1"])
def test_a_row_whose_file_or_page_is_missing_is_not_asked(batch, row):
    shutil.copy(DATA / "inputs/two_pages.pdf", "in")
    Path("in/table.csv").write_text(f"file,page\n{row}\ntwo_pages.pdf,2\n")
    assert batch.run("--prompt=What?", source="in/table.csv") == 1
    assert sorted("error" in line for line in batch.lines()) == [False, True]
    assert batch.asked == 1


@pytest.mark.parametrize("name", ["1-12.png", "1_12.png", "1.12.png", "1 12.png"])
def test_a_file_that_was_not_uploaded_is_not_taken_for_one_with_the_same_digits(name):
    with pytest.raises(UserError, match="was not uploaded"):
        make_upload_finder([Path("uploads/11-2.png")])(name)


def test_a_model_that_is_swapped_during_the_run_is_reported(batch, monkeypatch):
    append = ResultsFolder.append
    monkeypatch.setattr(
        ResultsFolder, "append", lambda *given: (append(*given), setattr(batch.server, "models", ["other"]))
    )
    batch.run()
    assert "went from served to other during the run" in batch.said


@pytest.mark.parametrize("reading", ["--task=read", "--fields=animal"])
def test_a_batch_begun_under_the_earlier_auto_keeps_its_budget(batch, reading):
    write_settings(Path("listed.toml"), batch.server.entry("Qwen/Qwen3-VL-2B-Instruct", concurrency=1))
    batch.run()
    earlier_budget = batch.lines()[0]["budget"]  # Auto still comes to this for a plain question.
    batch.run(reading, f"--budget={earlier_budget}")
    first = batch.lines()[0]
    batch.run(reading)  # A budget that was chosen is not taken for the earlier Auto.
    assert [line["budget"] for line in batch.lines()] == ["released"] * 2

    del first["earlier_auto"]
    shutil.rmtree("out")
    Path("out").mkdir()
    Path("out/results.jsonl").write_text(json.dumps(first) + "\n")
    asked_before = batch.asked
    for _ in range(2):
        batch.run(reading, columns=("far", "far,temperature=1,seed=1"))
        assert batch.asked == asked_before + 3
        assert [line["budget"] for line in batch.lines()] == [earlier_budget] * 4
        assert "begun when Auto meant a smaller budget" in batch.said
    assert batch.lines()[0]["key"] == first["key"]
