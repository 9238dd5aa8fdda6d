"""A question may show a whole document, or several files in their places in the text."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import DATA, noise
from vlmdemo.api import batches
from vlmdemo.evals.batches.questions import Question, QuestionFile, QuestionSet


@pytest.fixture
def document(batch):
    shutil.copy(DATA / "inputs/two_pages.pdf", "in")


@pytest.fixture
def ask(batch, monkeypatch):
    def run(*questions):
        monkeypatch.setattr(batches, "read_source", lambda *_: QuestionSet(list(questions), []))
        return batch.run()

    return run


def compare(second, prompt="Is <image 1> like <image 2>?"):
    return Question("a.png", Path("in/a.png"), prompt, ("yes",), more_files=(second,))


def on_disk(name):
    return QuestionFile(name, Path("in", name))


def sent_parts(body):
    return [part.get("text", "PICTURE") for part in body["messages"][-1]["content"]]


def report_rows():
    return json.loads(re.search(r'id="rows">([^<]*)<', Path("out/report.html").read_text(encoding="utf-8"))[1])["rows"]


def test_a_question_with_no_page_is_asked_once_about_the_whole_document(batch, document):
    Path("in/t.csv").write_text("file,prompt,expected\ntwo_pages.pdf,Is it signed?,yes\ntwo_pages.pdf,Is it blank?,no")
    batch.say("Yes")
    for _ in range(2):
        assert batch.run(source="in/t.csv") == 0
    assert batch.asked == 2
    assert sent_parts(batch.server.bodies[0]) == ["PICTURE", "PICTURE", "Is it signed?"]
    assert [(line["page"], line["correct"]) for line in batch.lines()] == [(None, 1), (None, 0)]
    assert "--pages" not in batch.lines()[0]["command"]
    row = report_rows()[0]
    assert len(row["morePictures"]) == len(row["cells"][0]["moreDrawings"]) == 1


def test_a_folders_documents_are_read_page_by_page(batch, document):
    batch.run("--task=read")
    assert [line["page"] for line in batch.lines()] == [None, None, 1, 2]


def test_true_boxes_in_a_document_need_a_page(batch, document):
    Path("in/t.jsonl").write_text(json.dumps({"file": "two_pages.pdf", "prompt": "cat", "boxes": [[0, 0, 99, 99]]}))
    assert batch.run("--task=detect", source="in/t.jsonl") == 1
    assert "Give its row one file and a page" in batch.said
    assert batch.asked == 0


def test_pictures_go_in_their_places_and_each_counts_in_the_key(batch, ask):
    noise((32, 32), 7).save("in/c.png")
    questions = [compare(on_disk("b.png")), compare(on_disk("c.png"))]
    batch.say_in_turn("Yes", "No")
    assert ask(*questions) == 0
    assert sent_parts(batch.server.bodies[0]) == ["Is ", "PICTURE", " like ", "PICTURE", "?"]
    assert [line["files"] for line in batch.lines()] == [["a.png", "b.png"], ["a.png", "c.png"]]
    assert batch.lines()[0]["command"] is None
    assert "50%" in batch.said
    assert [row["file"] for row in report_rows()] == ["a.png + b.png", "a.png + c.png"]
    noise((32, 32), 8).save("in/c.png")
    ask(*questions)
    assert batch.asked == 3


def test_a_further_file_may_be_inside_the_table(batch, ask):
    embedded = QuestionFile("pictures/0123456789ab.png", None, picture=Path("in/b.png").read_bytes())
    assert ask(compare(embedded, prompt="Alike?")) == 0
    assert Path("out", embedded.file).exists()
    assert "0123456789ab.png" in batch.lines()[0]["command"]


def test_a_further_file_that_is_missing_fails_its_cell(batch, ask):
    assert ask(compare(QuestionFile("gone.png", None, "gone.png is missing."))) == 1
    assert batch.lines()[0]["error"] == "gone.png is missing."
    assert batch.asked == 0
