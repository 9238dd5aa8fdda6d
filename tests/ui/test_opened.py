"""`vlmdemo open`, which serves one results folder for voting and grading."""

import json
import os
import re
import socket
import zipfile

import pytest
from starlette.testclient import TestClient

from tests.support import DATA
from vlmdemo.cli import main
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.ui.opened.server import OpenedBatch


@pytest.fixture
def folder(tmp_path):
    """A folder from the first release."""
    with zipfile.ZipFile(DATA / "formats/1/batch.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "out"


def connect(folder):
    opened = OpenedBatch(folder)
    client = TestClient(opened.app, base_url="http://127.0.0.1")
    client.params = {"token": opened.token}
    return client


def grade_first_answer(client, folder, batch=None):
    batch = batch or re.search(r'data-batch="(\w+)"', client.get("/").text)[1]
    answer_id = make_answer_id(ResultsFolder(folder).read_lines()[0])
    changes = {answer_id: {"right": False, "note": "Blurred"}}
    return client.post("/events/grade", json={"request": "1", "batch": batch, "changes": changes}).json()


def test_a_grade_goes_into_the_folder_and_the_downloads_and_the_results_stay_as_they_are(folder):
    results = {name: (folder / name).read_bytes() for name in ("results.jsonl", "results.csv", "report.html")}
    client = connect(folder)
    assert len(grade_first_answer(client, folder)["stored"]) == 1
    assert "Blurred" in (folder / "grades.jsonl").read_text()
    for name in results:
        assert "Blurred" in client.get(f"/files/{name}").text
    assert {name: (folder / name).read_bytes() for name in results} == results
    assert client.get("/files/report.html").headers["content-security-policy"].startswith("sandbox")


def test_a_grade_for_another_folder_or_during_a_run_is_not_stored(folder):
    client = connect(folder)
    batch = re.search(r'data-batch="(\w+)"', client.get("/").text)[1]
    assert "another folder" in grade_first_answer(client, folder, "other")["error"]
    with ResultsFolder(folder).lock():
        assert "running" in grade_first_answer(client, folder, batch)["error"]
    assert "Blurred" not in (folder / "grades.jsonl").read_text()


def test_only_the_printed_address_opens_it_and_only_its_downloads_are_served(folder):
    client = connect(folder)
    assert client.get("/", headers={"host": "example.com"}).status_code == 403
    assert client.post("/events/grade", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert client.get("/files/grades.jsonl").status_code == 404
    assert client.post("/events/grade", content="[]").status_code == 400
    client.params = {"token": "é"}
    refused = [client.get("/"), client.get("/files/results.csv"), client.post("/events/grade")]
    assert [response.status_code for response in refused] == [403] * 3


def raise_version(path):
    line = json.loads(path.read_text().splitlines()[0])
    path.write_text(json.dumps(line | {"version": 99}) + "\n")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: folder.rename(folder.with_name("moved")), "does not exist"),
        (lambda folder: (folder / "results.jsonl").unlink(), "is not a batch's folder"),
        (lambda folder: (folder / "results.jsonl").write_text('{"loss": 1}\n'), "is not from vlmdemo"),
        (lambda folder: (folder / "report.html").unlink(), "killed before its end"),
        (lambda folder: (folder / "report.html").write_text("Mine"), "is not a report"),
        (lambda folder: (folder / "report.html").write_text('<meta name="vlmdemo-report" content="99">'), "newer"),
        (lambda folder: raise_version(folder / "results.jsonl"), "newer vlmdemo"),
        (lambda folder: raise_version(folder / "grades.jsonl"), "newer vlmdemo"),
    ],
)
def test_a_folder_that_cannot_be_opened_gets_the_reason(folder, spoil, message, capsys):
    spoil(folder)
    assert main(["open", str(folder)]) == 1
    assert message in capsys.readouterr().err


def test_a_running_batch_a_read_only_folder_and_a_taken_port_get_the_reason(folder, capsys, monkeypatch):
    with ResultsFolder(folder).lock():
        assert main(["open", str(folder)]) == 1
    assert "is running" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["open", str(folder), "--port", str(taken.getsockname()[1])]) == 1
    assert "is in use" in capsys.readouterr().err
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Root may write whatever the mode is.
    assert main(["open", str(folder)]) == 1
    assert "is read-only" in capsys.readouterr().err
