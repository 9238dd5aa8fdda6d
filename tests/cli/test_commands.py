import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.support import CAT, COFFEE, DATA, EXAMPLES, ROOT, SMOLVLM, ask, assistant, token_ids, user
from tests.ui.browser import scripted
from vlmdemo.cli import main
from vlmdemo.cli.arguments import parse_arguments
from vlmdemo.cli.output import printable
from vlmdemo.engine.local.sequence import Sequence
from vlmdemo.families.catalog import RELEASES


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--device", "cpu", "--json"])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_inspect_covers_the_catalog_with_nothing_downloaded_and_without_torch(fake_hub):
    models = [word for release in RELEASES for word in ("--model", release.id)]
    command = [sys.executable, "-X", "importtime", ROOT / "app.py", "inspect", CAT, EXAMPLES / "ball.mp4", "--json"]
    done = subprocess.run([*command, *models], capture_output=True, text=True, check=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["model"] for line in lines] == [release.id for release in RELEASES] * 2
    assert all(line["visual_tokens"] > 0 for line in lines)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "PIL" in imported
    assert not imported & {"torch", "transformers", "gradio", "numpy"}


def test_inspect_an_image(run):
    status, (line,) = run("inspect", CAT, "--model", SMOLVLM, "--budget", "released")
    expected = {"file": str(CAT), "kind": "image", "width": 451, "height": 300, "resized": [2048, 1536], "notes": []}
    assert status == 0
    assert line["visual_tokens"] == 832
    assert line.items() >= expected.items()
    _, (line,) = run("inspect", CAT, "--model", SMOLVLM)
    assert line["budget"] == 320
    assert line["notes"] == ["Below the released setting: 320 of 832 visual tokens."]


def test_inspect_a_clip_with_each_familys_own_rate(run):
    _, lines = run("inspect", EXAMPLES / "ball.mp4", "--budget", "released")
    assert {(line["kind"], line["duration"]) for line in lines} == {("video", 5.0)}
    assert [len(line["timestamps"]) for line in lines] == [10, 11, 6, 6]
    assert lines[2]["timestamps"] == lines[3]["timestamps"] == [0, 1, 2, 3, 4, 4.9583]


def test_inspect_goes_on_after_a_bad_file_or_model(run):
    status, lines = run("inspect", DATA / "inputs/empty.png", CAT, "--model", "no such", "--model", SMOLVLM)
    assert status == 1
    assert [sorted(line) for line in lines[:2]] == [["error", "model"], ["error", "file"]]
    assert lines[2]["visual_tokens"] == 320


def test_inspect_writes_pictures_that_never_overwrite_each_other(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, source in {"a": CAT, "b": COFFEE}.items():
        Path(folder).mkdir()
        Path(folder, "same.png").write_bytes(source.read_bytes())
    others = [DATA / "inputs" / name for name in ("two_pages.pdf", "thin.png", "one_pixel.png", "webcam.webm")]
    status, lines = run("inspect", "a/same.png", "b/same.png", *others, "--out", "new/out")
    assert status == 0
    assert len({line["picture"] for line in lines}) == 28
    assert len({line["decoded"] for line in lines}) == 7
    assert all(Path(line["picture"]).is_absolute() and Image.open(line["picture"]).width > 900 for line in lines)
    assert Image.open(lines[0]["decoded"]).tobytes() == Image.open(CAT).convert("RGB").tobytes()


def test_models(run, fake_hub):
    status, lines = run("models")
    assert status == 0
    assert [line["model"] for line in lines] == [release.id for release in RELEASES]
    assert [line["model"] for line in lines if line["default"]] == [SMOLVLM]
    assert not any(line["downloaded"] for line in lines)
    assert all(line["download_bytes"] <= line["memory_bytes"] > line["memory_4bit_bytes"] for line in lines)
    assert not next(line for line in lines if "235B" in line["model"])["fits_4bit"]


def test_ask_holds_one_conversation_with_each_model(run, engine, tiny_model, tmp_path):
    one, other = tiny_model("molmo2"), tiny_model("isaac")
    models = ["--model", one, "--model", "no such", "--model", other]
    status, lines = run("ask", "What?", *models, CAT, "--then", "More?", "--max-new-tokens", 8, "--out", tmp_path)
    assert status == 1
    assert [line["model"] for line in lines] == [one, one, "no such", other, other]
    first, second = lines[:2]
    follow_up = ask(engine, one, user("What?", CAT), assistant(first["text"]), user("More?"))
    assert second["token_ids"] == token_ids(follow_up)
    assert second["text"] == follow_up.text
    assert first["visual_tokens"] == 392
    assert first["precision"] == "float32"
    assert first["finish"] == "length"
    assert min(first["first_token_s"], first["tokens_per_s"], first["weights_bytes"]) > 0
    assert Path(first["pictures"][0]).exists()


def test_ask_gives_marks_and_writes_every_picture(run, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "script").write_text('The <tracks coords="0.0 1 100 500;0.5 1 150 500">ball</tracks> rolls.')
    monkeypatch.setenv("SCRIPT", str(tmp_path / "script"))
    monkeypatch.setattr(Sequence, "answer", scripted.answer)
    flags = "--task", "track", "--attention", "rolls", "--attention", "absent", "--out", tmp_path
    status, (line,) = run("ask", "ball", EXAMPLES / "ball.mp4", "--model", tiny_model("molmo2"), *flags)
    track = {"kind": "track", "label": "ball", "input": 0, "points": [[64, 180], [96, 180]], "times": [0, 0.5]}
    assert status == 0
    assert line["marks"] == [track]
    assert list(line["attention"]) == ["rolls"]
    assert "Track the ball." in line["sent"]
    files = *line["pictures"], *line["marked"], *line["attention"]["rolls"], *line["crops"][0]
    assert [Image.open(file).width for file in files] == [1320, 1320, 1320, 378]


def test_ask_names_a_task_that_the_model_cannot_do(run, fake_hub):
    status, (line,) = run("ask", "cats", CAT, "--task", "point")
    assert status == 1
    assert line["error"].split(":")[0] == "SmolVLM-256M-Instruct cannot point"


def test_inspect_warns_prunes_and_charts(run, tmp_path):
    status, lines = run("inspect", EXAMPLES / "ball.mp4", "--budget", "released", "--pruning", 0.5, "--out", tmp_path)
    assert status == 0
    assert [line["visual_tokens"] for line in lines[:2]] == [550, 891]
    assert lines[1]["scale"] == 0.5906
    assert lines[1]["warnings"][0] == "Shrunk 1.7 times: small text may be lost."
    assert "Molmo2-4B" in "".join(ElementTree.parse(lines[0]["chart"]).getroot().itertext())


def test_ask_with_media_alone_in_4bit(run, tiny_model):
    status, (line,) = run("ask", "", CAT, "--model", tiny_model("qwen3_vl"), "--4bit", "--max-new-tokens", 2)
    assert status == 0
    assert line["precision"][:4] == "4bit"
    assert len(line["token_ids"]) == 2


def test_ask_prints_only_the_answer_on_standard_output(capsys, engine, tiny_model):
    assert main(["ask", "Hi", "--model", tiny_model("isaac"), "--max-new-tokens", "8", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert out == printable(ask(engine, tiny_model("isaac"), user("Hi")).text) + "\n"
    assert "tokens/s" in err


def test_ask_gives_no_answer_when_no_file_could_be_read(run):
    status, (line,) = run("ask", "What?", DATA / "inputs/empty.png")
    assert status == 1
    assert "empty" in line["error"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["inspect"], "FILE"),
        (["inspect", "a.png", "--budget", "0"], "budget"),
        (["inspect", "a.png", "--budget", "lots"], "budget"),
        (["inspect", "a.png", "--device", "tpu"], "--device"),
        (["ask", " "], "nothing to ask"),
        (["ask", "Hi", "--max-new-tokens", "0"], "answer length"),
        (["ask", "Hi", "--top-p", "2"], "Top-p"),
        (["ask", "Hi", "--temperature", "nan"], "temperature"),
        (["--port", "70000"], "--port"),
        (["frobnicate"], "invalid choice"),
    ],
)
def test_a_wrong_call_exits_with_2(capsys, arguments, named):
    with pytest.raises(SystemExit) as raised:
        main(arguments)
    assert raised.value.code == 2
    assert named in capsys.readouterr().err.splitlines()[-1]


def test_settings_from_flags_then_environment_then_defaults(monkeypatch, capsys):
    arguments, settings = parse_arguments([])
    assert arguments.command == "serve"
    assert settings.host == "127.0.0.1"
    assert settings.on_loopback is True
    monkeypatch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
    monkeypatch.setenv("VLMDEMO_VIDEO_READER", "decord")
    settings = parse_arguments(["--4bit"])[1]
    assert settings.on_loopback is False
    assert settings.four_bit is True
    assert settings.video_reader == "decord"
    assert parse_arguments(["serve", "--host", "localhost"])[1].on_loopback
    monkeypatch.setenv("VLMDEMO_MEMORY_GB", "plenty")
    with pytest.raises(SystemExit):
        parse_arguments([])
    assert "VLMDEMO_MEMORY_GB is 'plenty'" in capsys.readouterr().err


def test_a_cut_inside_the_reasoning_names_the_flag(tiny_model, capsys):
    assert main(["ask", "Hi", "--model", tiny_model("thinking"), "--max-new-tokens", "5", "--device", "cpu"]) == 0
    assert (
        "still reasoning after 5 tokens, so there is no answer yet. Raise --max-new-tokens." in capsys.readouterr().err
    )


def test_top_k_and_the_presence_penalty_are_recorded_and_repeated(run, tiny_model):
    flags = "--temperature", 1, "--top-k", 5, "--presence-penalty", 1.5, "--max-new-tokens", 6
    _, (line,) = run("ask", "Hi", "--model", tiny_model("isaac"), *flags)
    assert line["top_k"] == 5
    assert line["presence_penalty"] == 1.5
    assert run(*shlex.split(line["command"])[1:])[1][0]["token_ids"] == line["token_ids"]
