"""The task `when` in the commands, in Python and in a saved conversation, on a stand-in server."""

import base64
import json
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.searching import CAT_SPAN, stage_search
from tests.support import CAT, DATA, ROOT, SMOLVLM, conversation_of, talk, write_clip, write_settings
from vlmdemo.api import calls
from vlmdemo.api.chunks import stream_chunks
from vlmdemo.api.completions import CompletionRequest, build_conversation
from vlmdemo.chat import saved
from vlmdemo.chat.export.script import make_script
from vlmdemo.chat.questions import make_question
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Scan
from vlmdemo.engine.engine import Engine

SAMPLE = DATA / "formats/3/search.vlmdemo"


@pytest.fixture
def run(fake_server, fake_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stage_search(fake_server, Path("clip.mp4"))
    write_settings(Path("listed.toml"), fake_server.entry("served"))

    def run(*arguments):
        status = main([*arguments, "--settings=listed.toml", "--device=cpu"])
        printed = capsys.readouterr()
        return status, printed.out, printed.err

    return run


def search(run, thing, *flags):
    return run("ask", thing, "clip.mp4", "--task=when", "--model=far", *flags)


def read_saved(path, folder):
    return saved.read(path, folder, Settings(), find_checkpoint=lambda _model: None)


def test_the_plan_comes_first_and_once_and_the_spans_are_the_output(run):
    status, out, err = search(run, "a cat", "--frames=100")
    assert (status, out) == (0, "0:04.0 to 0:07.0\n")
    assert err.startswith("Checks 100 frames in about ")
    assert err.count("can catch an event of 0.1 s") == 1
    assert "Searching clip.mp4" in err
    assert search(run, "a dog")[:2] == (0, "Not found.\n")


def test_the_line_has_moments_in_the_whole_clips_time_and_its_command_repeats_them(run):
    line = json.loads(search(run, "a cat", "--json", "--span=2,9", "--out=pictures")[1])
    assert line["moments"] == [pytest.approx(CAT_SPAN, abs=0.35)]
    assert line["search"]["complete"]
    assert f"--frames={line['search']['frames']}" in line["command"]
    assert Path(line["pictures"][0]).exists()
    again = json.loads(run(*shlex.split(line["command"])[1:], "--json")[1])
    assert again["moments"] == line["moments"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_ctrl_c_prints_what_was_found(run, monkeypatch, flags):
    answer = Engine.answer

    def interrupted(*arguments):
        for event in answer(*arguments):
            yield event
            if isinstance(event, Scan) and event.checks and event.checks[-1][0] > 8:
                raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "answer", interrupted)
    status, out, _ = search(run, "a cat", "--frames=100", *flags)
    assert status == 130
    if flags:
        line = json.loads(out)
        assert (line["moments"], line["finish"], line["search"]["complete"]) == ([CAT_SPAN], "stopped", False)
    else:
        assert out == "0:04.0 to 0:07.0. Stopped, having reached 0:08.1.\n"


@pytest.mark.parametrize("flags", [["--closer"], ["--code=openai"], ["--attention=cat", "--out=pictures"]])
def test_flags_that_a_search_has_no_use_for_are_refused_before_any_work(run, fake_server, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        search(run, "a cat", *flags)
    assert "A search asks about each frame" in capsys.readouterr().err
    assert not fake_server.bodies


@pytest.mark.parametrize("files", [[], [str(CAT)], ["clip.mp4", "clip.mp4"]])
def test_a_search_needs_one_clip(run, files):
    status, _, err = run("ask", "a cat", *files, "--task=when", "--model=far")
    assert status == 1
    assert "video" in err


def test_inspect_gives_the_plan_without_torch(fake_hub, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 100)
    command = [sys.executable, "-X", "importtime", ROOT / "app.py", "inspect", clip, "--task=when", "--frames=12"]
    done = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, check=True)
    assert done.stdout.count("Checks 12 frames") == 4
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    arguments = {"budget": "auto", "frames": 12, "task": "when", "region": None, "span": None, "pages": ""}
    (line,) = calls.inspect_file(clip, [SMOLVLM], arguments, Settings(), "cpu")
    assert (line["search"]["frames"], line["search"]["shortest_event_s"], len(line["timestamps"])) == (12, 0.9, 12)


def test_a_search_is_saved_and_repeated(run, fake_server, listing, tmp_path):
    settings = listing(fake_server.entry("served"))
    question = make_question("a cat", [Path("clip.mp4")], settings, task="when")
    chat = talk(conversation_of("far"), Engine(settings), question, question.with_media(()))
    with Path("chat.vlmdemo").open("wb") as file:
        saved.write(chat, file)
    again = read_saved(Path("chat.vlmdemo"), tmp_path)
    assert again.get_exchange(1).answer.scan.moments
    assert [each.answer.scan for each in again.threads[0]] == [each.answer.scan for each in chat.threads[0]]
    line = json.loads(run("ask", "--repeat=chat.vlmdemo", "--json")[1])
    assert line["same_text"]


def test_the_stream_has_the_moments_so_far(run, fake_server, listing):
    settings = listing(fake_server.entry("served"))
    question = make_question("a cat", [Path("clip.mp4")], settings, task="when")
    (first,), *_, (last,) = calls.stream_answers(Engine(settings), conversation_of("far"), question)
    assert (first["moments"], first["finish"]) == ([], None)
    assert last["moments"] == [pytest.approx(CAT_SPAN, abs=0.35)]


def test_a_reply_in_openais_protocol_has_the_moments(run, fake_server, listing, tmp_path):
    settings = listing(fake_server.entry("served"))
    url = "data:video/mp4;base64," + base64.b64encode(Path("clip.mp4").read_bytes()).decode()
    parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "a cat"}]
    request = CompletionRequest(model="far", task="when", messages=[{"role": "user", "content": parts}])
    *_, last_chunk = stream_chunks(request, build_conversation(request, tmp_path, settings, ""), Engine(settings))
    assert last_chunk["moments"] == [pytest.approx(CAT_SPAN, abs=0.35)]


def test_the_sample_of_format_3_opens_whole_and_refuses_what_a_search_lacks(tmp_path):
    chat = read_saved(SAMPLE, tmp_path)
    exchange = chat.get_exchange(0)
    scan = exchange.answer.scan
    assert replace(scan, checks=(), moments=(), estimated_s=0) == Scan(0, 6, 0, 2.0, (0, 10), is_complete=True)
    assert (scan.checks[0], len(scan.checks)) == ((0, 0), 10)
    assert list(scan.moments) == [pytest.approx(tuple(CAT_SPAN), abs=0.35)]
    for refused in (chat.continue_answer, chat.look_closer, lambda _column: make_script("openai", exchange)):
        with pytest.raises(UserError, match="A search"):
            refused(0)


@pytest.mark.parametrize(
    "damage",
    [
        {"input": 1},
        {"frame_count": 0},
        {"span": [10, 0]},
        {"checks": [[1, 2]]},
        {"checks": [[2, 0], [1, 0]]},
        {"moments": [[7, 4]]},
        {"moments": [[4, 11]]},
        {"estimated_s": float("nan")},
    ],
)
def test_a_damaged_search_is_refused(tmp_path, damage):
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(tmp_path / "damaged.vlmdemo", "w") as damaged:
        members = {name: sample.read(name) for name in sample.namelist()}
        content = json.loads(members["conversation.json"])
        content["columns"][0]["exchanges"][0]["scan"] |= damage
        for name, data in (members | {"conversation.json": json.dumps(content)}).items():
            damaged.writestr(name, data)
    with pytest.raises(UserError, match=r"damaged\.vlmdemo"):
        read_saved(tmp_path / "damaged.vlmdemo", tmp_path)
