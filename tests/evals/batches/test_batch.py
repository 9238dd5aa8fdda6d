import csv
import io
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import vlmdemo
from tests.support import CAT, COFFEE, DATA, EXAMPLES, noise
from vlmdemo.chat.column import Column
from vlmdemo.cli import main
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import pool
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.evals.batches.storage.results_csv import build_results_csv


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for source in (CAT, COFFEE):
        shutil.copy(source, tmp_path / "in")
    return tmp_path / "in"


def written(name="results.jsonl"):
    with open(f"out/{name}") as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


@pytest.fixture
def run(capsys, tiny_model, folder):
    def run(*flags, source="in", models=("isaac",)):
        named = [word for name in models for word in ("--model", tiny_model(name))]
        usual = "--out", "out", "--max-new-tokens", "4", "--budget", "64", "--device", "cpu", "--json"
        status = main(["batch", source, *named, *usual, *map(str, flags)])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_each_model_loads_once_and_each_file_is_encoded_once(run, folder, tiny_model, monkeypatch, encoder_runs):
    loads, load = [], pool.load
    monkeypatch.setattr(pool, "load", lambda checkpoint, *rest: loads.append(checkpoint.id) or load(checkpoint, *rest))
    shutil.copy(DATA / "inputs/two_pages.pdf", folder)
    sampled = f"{tiny_model('isaac')},temperature=1.0,seed=3"
    status, new = run("--prompt", "A", "--prompt", "B", "--column", sampled, models=("isaac", "qwen3_vl"))
    assert status == 0
    assert len(new) == 24
    assert len(loads) == 2
    assert len(encoder_runs) == 8
    assert sorted(map(str, new)) == sorted(map(str, written()))
    assert list(written()[-1].items())[:6] == [
        *{"version": 2, "file": "two_pages.pdf", "page": 2, "prompt": "B"}.items(),
        *{"column": sampled, "model": tiny_model("isaac")}.items(),
    ]


def test_a_cells_command_repeats_it(run, folder, tiny_model, capsys):
    shutil.copy(DATA / "inputs/two_pages.pdf", folder)
    run(
        "--prompt=-it's $HOME",
        "--system",
        "Be brief.",
        "--column",
        f"{tiny_model('molmo2')},4bit,temperature=2",
        models=(),
    )
    line = written()[-1]
    assert main([*shlex.split(line["command"])[1:2], "--json", "--device=cpu", *shlex.split(line["command"])[2:]]) == 0
    again = json.loads(capsys.readouterr().out)
    names = "text", "seed", "precision", "revision", "prompt_tokens", "versions"
    assert [again[name] for name in names] == [line[name] for name in names]


def test_only_what_changed_is_run_again_and_nothing_is_lost(run, folder):
    assert len(run()[1]) == 2
    first = written()
    assert run() == (0, [])
    assert written() == first
    noise((64, 64)).save(folder / "coffee.png")
    assert [line["file"] for line in run()[1]] == ["coffee.png"]
    assert len(run("--budget", 16)[1]) == len(run("--max-new-tokens", 3)[1]) == len(written()) == 2
    assert len(written("earlier.jsonl")) == 5
    assert run()[1] == []


def test_changed_weights_are_run_again(run, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("isaac"), tmp_path / "tuned")
    run("--model", model, models=())
    (model / "model.safetensors").touch()
    assert len(run("--model", model, models=())[1]) == 2


def test_a_mended_expected_is_scored_with_no_new_answer(run, folder):
    def table(expected, *flags):
        with (folder / "table.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file", "prompt", "expected"), ("chelsea.png", "Who?", expected)])
        return run(*flags, source="in/table.csv")[1]

    (line,) = table("no such answer")
    assert line["correct"] == 0
    assert table(line["text"], "--metric=exact") == []
    assert written()[0]["correct"] == 1


def test_a_failed_cell_stays_one_cell_and_is_tried_again(run, folder, tmp_path):
    (folder / "broken.png").write_bytes(CAT.read_bytes()[:999])
    status, lines = run("--model", "no-such-model")
    assert status == 1
    assert ["error" in line for line in written()] == [True, True, False, True, False, True]
    assert "broken.png is damaged" in lines[0]["error"]
    shutil.copy(EXAMPLES / "coins.png", folder / "broken.png")
    assert [line["file"] for line in run()[1] if "text" in line] == ["broken.png"]


@pytest.mark.slow
def test_after_kill_9_the_same_command_repeats_nothing(run, folder, tiny_model, tmp_path):
    for seed in range(40):
        noise((64, 64), seed).save(folder / f"{seed}.png")
    flags = ["--model", tiny_model("isaac"), "--out", "out", "--max-new-tokens", "4", "--budget", "64", "--json"]
    command = [sys.executable, "-m", "vlmdemo", "batch", "in", "--device", "cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for _ in range(3):
            process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    before = written()
    with (tmp_path / "out/results.jsonl").open("a") as file:
        file.write('{"version": 1, "fi')
    status, new = run()
    assert 3 <= len(before) < 42
    assert status == 0
    assert len(before) + len(new) == 42
    assert len(written()) == 42
    assert all(line in written() for line in before)


def test_stopping_writes_the_report_and_caches_stay_flat(folder, tiny_model, tmp_path):
    for seed in range(12):
        noise((451, 300), seed).save(folder / f"{seed}.png")

    def stopped(out, **settings):
        engine = Engine(Settings(device="cpu", **settings))
        batch = Batch(
            read_source(folder, BatchSpec(["A"]), out).questions,
            [Column(tiny_model("qwen3_vl"))],
            Options(max_new_tokens=2),
            out,
        )
        events, held, messages = batch.run(engine, Settings()), [], []
        while len(held) < 10:
            if isinstance(event := next(events), Progress):
                messages.append(event.message)
            else:
                held.append(engine.pool.count_cached_bytes())
        events.close()
        return held, messages

    (flat,) = set(stopped(tmp_path / "alone", max_running=1)[0])
    held, messages = stopped(out := tmp_path / "out")
    assert max(held) <= flat  # when a cell ends, the next may not have its features yet
    assert messages[-1].startswith("9 of 14 done, about ")
    assert "10 cells of 14. The batch is not finished" in (out / "report.html").read_text()


def test_the_csv_is_safe_in_a_spreadsheet():
    texts = ["=1+1", " +A1", "-x", "@SUM(A1)", "\t=1", "plain, with\na break"]
    content = build_results_csv([{"text": text, "seconds": -1} for text in texts])
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert [row["answer"] for row in rows] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert rows[0]["seconds"] == "-1"


@pytest.mark.parametrize(
    ("name", "line"),
    [("results.jsonl", '{"mine": 1}'), ("results.jsonl", '{"version": 99, "key": ""}'), ("results.csv", "mine")],
)
def test_results_of_another_program_or_version_are_left_alone(run, tmp_path, name, line):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(line)
    assert run() == (1, [])
    assert (tmp_path / "out" / name).read_text() == line


def test_columns_that_share_an_encoding_are_each_charged_for_it(run, tiny_model):
    first, second = run("--column", f"{tiny_model('isaac')},seed=1", source="in/chelsea.png")[1]
    assert second["reused_tokens"] > first["reused_tokens"]
    decoding = (second["answer_tokens"] - 1) / second["tokens_per_s"]
    assert second["seconds"] == pytest.approx(first["first_token_s"] + decoding, abs=0.002)


def test_two_batches_cannot_share_a_folder(run, tmp_path):
    with ResultsFolder(tmp_path / "out").lock():
        assert run() == (1, [])


def test_a_later_option_changes_the_key_only_where_it_is_used(run, tiny_model):
    settings = "", ",top_k=0,presence_penalty=0", ",presence_penalty=1"
    keys = [run("--column", tiny_model("isaac") + each, models=()) and written()[0]["key"] for each in settings]
    assert keys[0] == keys[1] != keys[2]


def test_loops_and_answers_that_are_set_aside_are_counted(run, tiny_model, capsys, monkeypatch, tmp_path):
    run()
    monkeypatch.setattr(
        "vlmdemo.engine.local.sampling.Sampler.__call__", lambda sampler, logits: logits.new_tensor([260]).long()
    )
    assert main(["batch", "in", "--model", tiny_model("isaac"), "--out", "out", "--device", "cpu"]) == 0
    said = capsys.readouterr().err
    assert "2 earlier answers had other" in said
    assert "Ended in a loop, and scored as they stand: 2 answers." in said
    assert "2 answers ended in a loop" in (tmp_path / "out/report.html").read_text()


def test_a_table_gives_regions_and_a_column_looks_closer(run, folder, tiny_model):
    rows = (
        "file,prompt,region",
        'chelsea.png,What?,"0,0,200,100"',
        "chelsea.png,What?,",
        "chelsea.png,What?,900 0 999 9",
    )
    (folder / "table.csv").write_text("\n".join(rows))
    closer = "--column", f"{tiny_model('isaac')},closer,trim"
    status, lines = run(*closer, source="in/table.csv")
    assert status == 1
    assert sum("lies outside" in line.get("error", "") for line in lines) == 2
    answered = {(line.get("asked_region"), bool(line["closer"])): line for line in lines if "text" in line}
    assert len(answered) == 4
    assert answered["region 0,0,200,100", False]["region"] == [0, 0, 200, 100]
    assert all(box[2] <= 200 for box in answered["region 0,0,200,100", True]["closer"]["regions"])
    assert not any("text" in line for line in run(*closer, source="in/table.csv")[1])


def test_columns_may_differ_in_their_prompts_alone(run, tiny_model):
    model = tiny_model("isaac")
    run("--prompt", "B", "--system", "C")
    wanted = [line["text"] for line in written()]
    run(
        "--prompt",
        "A",
        "--column",
        f"{model},prompt=B,system=C",
        "--column",
        f'{model},prompt="{{prompt}}\\nD"',
        models=(),
    )
    assert [line["text"] for line in written()[::2]] == wanted
    assert [shlex.split(line["command"])[2] for line in written()[:2]] == ["B", "A\nD"]


def test_a_table_that_is_open_in_excel_does_not_cost_the_report(run, monkeypatch):
    def replace(self, target, real=Path.replace):
        if target.name == "results.csv":
            raise PermissionError(13, "In use")
        return real(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert run()[0] == 0
    assert {"report.html", "results.new.csv"} <= {path.name for path in Path("out").iterdir()}


def test_sigterm_does_not_cost_the_report(run, monkeypatch):
    append, before = ResultsFolder.append, signal.signal(signal.SIGTERM, signal.SIG_IGN)
    monkeypatch.setattr(ResultsFolder, "append", lambda *given: (append(*given), signal.raise_signal(signal.SIGTERM)))
    try:
        assert run()[0] == 130
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "not finished" in Path("out/report.html").read_text()


def test_fields_from_python_are_scored_and_saved_as_a_spreadsheet(folder, tiny_model):
    (folder / "t.csv").write_text("file,kind,n\nchelsea.png,=cat,5")
    shape = {"properties": {"kind": {"const": "=cat"}, "n": {"enum": [1, 2]}}, "required": ["kind", "n"]}
    done = vlmdemo.batch(folder / "t.csv", out="out", columns=[tiny_model("isaac")], fields=shape, budget=64)
    assert done["columns"][0]["correct"] == 0.5
    assert done["columns"][0]["fields"] == {"kind": 1, "n": 0}
    *_, kind, number = openpyxl.load_workbook("out/fields.xlsx").active[2]
    assert kind.value == "=cat"
    assert kind.data_type == "s"
    assert number.value == done["results"][0]["data"]["n"]


def test_what_a_model_cannot_do_is_wrong_and_a_missing_file_is_not(run, folder):
    (folder / "t.csv").write_text('file,prompt,box\nchelsea.png,cat,"1,1,9,9"\ngone.png,cat,"1,1,9,9"')
    run("--task", "detect", source="in/t.csv", models=("idefics3",))
    assert [line.get("correct") for line in written()] == [0, None]
