"""How many of ZeroGPU's calls a batch and a closer look take, and what a call that fails leaves behind.

The model and the clock are scripted. tests/deploy/test_zerogpu.py has the real `spaces` package and real models.
"""

import json
import pickle
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import gradio as gr
import numpy as np
import pytest

from tests.scripted_engine import MOLMO, QWEN
from tests.support import CAT, collect, conversation_of, noise, request, talk, user, write_clip
from vlmdemo.chat.column import Column
from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Attention, Finished, Started, Token
from vlmdemo.engine.closer import pick_best_answer
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.device_errors import DeviceFailure
from vlmdemo.engine.moments import plan, search
from vlmdemo.engine.zerogpu import backend, call, worker
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.families.layout import Visual
from vlmdemo.families.pixels import PreprocessedVisual

CHARGED, DAILY_QUOTA_S = 1.5, 120
RUNS_LIMIT = "You have exceeded your ZeroGPU runs limit. "


class Platform:
    """Lends `calls_left` calls to an engine whose every answer has `tokens` tokens, of a second each."""

    def __init__(self, monkeypatch):
        self.now, self.tokens, self.calls_left = 0, 3, 100
        self.asked_s, self.refusals, self.preprocessed = [], 0, []
        self.tokens_by_file, self.errors_by_file, self.fatal_file = {}, {}, None
        monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(worker, "run_job", self._run_job)
        monkeypatch.setattr(backend.ZeroGPU, "_load_models", lambda *arguments: None)
        self.settings = Settings(device="cpu", zero_gpu=True)
        self.engine = Engine(self.settings)
        model = SimpleNamespace(network=SimpleNamespace(pixels=self))
        monkeypatch.setattr(self.engine.pool, "find", lambda checkpoint, four_bit: model)
        self._on_gpu = self.engine._zero_gpu._call_gpu
        self.engine._zero_gpu._call_gpu = self._call

    def preprocess_ahead(self, visual):
        self.preprocessed.append(visual.media.name)
        pixels = ({"pixels": np.zeros(1000, np.uint8)},)
        return PreprocessedVisual(visual.media, visual.layout, visual.released_tokens, visual.pruning, pixels)

    def _call(self, gpu_call):
        if not self.calls_left:
            self.refusals += 1
            raise gr.Error(RUNS_LIMIT)
        self.calls_left -= 1
        self.asked_s.append(gpu_call.duration_s)
        end = self.now + gpu_call.duration_s
        self._is_killed = False
        try:
            with closing(self._on_gpu(pickle.loads(pickle.dumps(gpu_call)))) as events:
                for event in events:
                    if self._is_killed:
                        raise gr.Error("GPU task aborted")
                    yield pickle.loads(pickle.dumps(event))
        except DeviceFailure:
            raise gr.Error("DeviceFailure") from None
        assert self.now <= end + 1, "The call overran."

    def _run_job(self, job, pool):
        visuals = tuple(Visual(each.media, each.layout, each.released_tokens, each.pruning) for each in job.visuals)
        if job.kind == "attention":
            weights = tuple(tuple(range(1, visual.tokens + 1)) for visual in visuals)
            yield Attention(weights, tuple((1,) * visual.tokens for visual in visuals))
            return
        file = visuals[0].media.path.name
        if file in self.errors_by_file:
            raise self.errors_by_file[file]
        self._is_killed = file == self.fatal_file
        facts = {"options": job.request.options, "visuals": visuals, "family": job.checkpoint.family.model_types[0]}
        budget = job.checkpoint.resolve_budget(job.request.options.budget, "cpu")
        yield Started(job.checkpoint.id, "bfloat16", 1, 10, visuals[0].tokens, budget, None, False, **facts)
        for number in range(self.tokens_by_file.get(file, self.tokens)):
            self.now += 1
            yield Token(number, "a", number + 1.0)
        yield Finished("stop")


@pytest.fixture
def platform(fake_hub, monkeypatch):
    return Platform(monkeypatch)


@pytest.fixture
def run(platform, tmp_path):
    """Runs a batch on twenty pictures, 00.png to 19.png. `run.lines()` reads its results from the disk."""
    (folder := tmp_path / "in").mkdir()
    for number in range(20):
        noise((64, 64), number).save(folder / f"{number:02}.png")

    def start(*columns, prompts=("What?",), **options):
        spec = BatchSpec(prompts=list(prompts))
        questions = read_source(folder, spec, tmp_path / "out").questions
        batch = Batch(questions, columns or [Column(QWEN)], Options(budget=64, **options), tmp_path / "out", spec=spec)
        return batch.run(platform.engine, platform.settings)

    def run(*columns, **options):
        list(start(*columns, **options))
        return run.lines()

    run.start, run.folder = start, folder
    run.lines = lambda: [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]
    return run


def test_a_batch_fills_each_call_and_cuts_no_answer_short(platform, run):
    platform.tokens_by_file = {"05.png": 25}  # It begins too late in the first call, and is asked again in the second.
    lines = run(Column(QWEN), Column(MOLMO))
    assert [line["finish"] for line in lines] == ["stop"] * 40
    assert [line["text"] for line in lines[9:13]] == ["aaa", "a" * 25, "a" * 25, "aaa"]
    assert len(platform.asked_s) == 6
    assert max(platform.asked_s) * CHARGED <= DAILY_QUOTA_S / 2
    assert len(platform.preprocessed) == 40


def test_an_answer_that_no_call_can_hold_ends_at_the_time_limit(platform, run):
    platform.tokens_by_file = {"03.png": 1000}
    lines = run()
    assert [line["file"] for line in lines if line["finish"] != "stop"] == ["03.png"]
    assert lines[3]["finish"] == "time"
    assert len(lines[3]["text"]) > 35


def test_a_set_length_gets_the_longest_call(platform, run):
    run(max_new_tokens=4000)
    assert platform.asked_s == [75]


def test_cells_share_their_pictures_pixels_and_a_call_takes_only_so_many(platform, run, monkeypatch):
    monkeypatch.setattr(call, "_MAX_PACKED_BYTES", 10_500)
    platform.tokens = 1
    assert len(run(prompts=("What?", "Where?"))) == 40
    assert len(platform.asked_s) == 2
    assert len(platform.preprocessed) == 21  # The picture on which the first call ends is needed by both.


def test_the_first_refusal_ends_a_batch_and_resuming_asks_only_the_rest(platform, run):
    platform.calls_left = 1
    with pytest.raises(UserError, match=r"with 27 cells not yet asked.*resuming.*runs limit"):
        run(Column(QWEN), Column(MOLMO))
    assert platform.refusals == 1
    assert [line.get("text") for line in run.lines()] == ["aaa"] * 13
    assert [line["column"] for line in run.lines()].count(MOLMO) >= 6

    platform.calls_left, platform.now = 100, 0
    assert [line["text"] for line in run(Column(QWEN), Column(MOLMO))] == ["aaa"] * 40
    assert platform.now == 27 * 3


def test_a_servers_column_is_finished_without_quota(platform, run, fake_server, listing):
    listing(fake_server.entry("served"))
    platform.calls_left = 0
    with pytest.raises(UserError, match="with 20 cells not yet asked"):
        run(Column(QWEN), Column("far"))
    assert [line["column"] for line in run.lines() if "text" in line] == ["far"] * 20


def test_a_killed_worker_fails_only_the_cell_that_it_was_on(platform, run):
    platform.fatal_file, platform.tokens = "05.png", 1
    lines = run()
    assert {line["file"]: line["error"] for line in lines if "text" not in line} == {
        "05.png": "ZeroGPU says: GPU task aborted"
    }
    assert len(lines) == 20
    assert platform.now == 19  # Nothing that was finished is asked again.


def test_a_cells_own_failure_spares_the_others(platform, run):
    platform.tokens = 1
    platform.errors_by_file = {"02.png": ModelUnable("Too long."), "04.png": DeviceFailure("The GPU failed.")}
    (run.folder / "07.png").write_bytes(b"no picture")
    failures = {line["file"]: line for line in run() if "text" not in line}
    assert list(failures) == ["02.png", "04.png", "07.png"]
    assert failures["02.png"]["model_failed"]
    assert failures["04.png"]["error"] == "The GPU failed."
    assert len(platform.asked_s) == 2


def test_each_answer_is_on_disk_while_its_call_goes_on_and_stop_ends_the_call(platform, run):
    with closing(run.start()) as events:
        lines = (event for event in events if isinstance(event, dict))
        next(lines), next(lines)
        assert len(run.lines()) == 2
    assert platform.now == 6
    assert len(platform.asked_s) == 1


def test_a_batch_packs_closer_looks_whole(platform, run):
    platform.tokens = 2
    lines = run(Column(QWEN, closer=True), Column(MOLMO))
    assert [line["finish"] for line in lines] == ["stop"] * 40
    assert sum(bool(line.get("closer")) for line in lines) == 20
    assert len(platform.asked_s) == 5


def test_a_closer_look_is_one_call_whose_looks_share_the_time(platform):
    platform.tokens = 1000
    answer = collect(platform.engine.answer(request(QWEN, user("What?", CAT), closer=True, max_new_tokens=None)))
    lengths = [len(look.tokens) for look in answer.closer.answers]
    assert len(lengths) > 2
    assert min(lengths) >= 8
    assert platform.asked_s == [DAILY_QUOTA_S / 2 / CHARGED]


def test_look_closer_under_an_answer_is_one_call_that_an_anonymous_visitor_can_still_afford(platform):
    comparison = talk(conversation_of(QWEN, MOLMO, max_new_tokens=None), platform.engine, user("What?", CAT))
    comparison.look_closer(0)
    talk(comparison, platform.engine)
    assert comparison.threads[0][0].answer.closer
    assert len(platform.asked_s) == 2
    assert sum(platform.asked_s) * CHARGED <= DAILY_QUOTA_S


def test_a_comparison_with_closer_looks_is_one_call_and_one_refusal(platform):
    def compare():
        comparison = talk(conversation_of(QWEN, MOLMO, closer=True), platform.engine, user("What?", CAT))
        return [thread[0] for thread in comparison.threads]

    platform.calls_left = 1
    assert all(exchange.answer.closer for exchange in compare())
    assert [exchange.error for exchange in compare()] == [f"ZeroGPU says: {RUNS_LIMIT.strip()}"] * 2
    assert platform.refusals == 1


def test_a_look_that_the_time_cut_off_loses_to_a_whole_one():
    sure_but_cut = Answer(tokens=[Token(1, "The", 1.0, probability=0.99)], finish="time")
    whole = Answer(tokens=[Token(2, "cat", 1.0, probability=0.5)], finish="stop")
    assert pick_best_answer([sure_but_cut, whole]) == 1


@pytest.mark.parametrize(("check_s", "finish"), [(0.2, "stop"), (2, "time")])
def test_a_search_fits_one_call_and_keeps_what_it_has_if_the_gpu_is_slow(
    platform, monkeypatch, tmp_path, check_s, finish
):
    def say_no(job, pool):
        yield Started(job.checkpoint.id, "bfloat16", 1, 10, 64, 64, None, False)
        platform.now += check_s
        yield Token(1, "No", check_s)
        yield Finished("length")

    plan._check_times_s.clear()
    monkeypatch.setattr(worker, "run_job", say_no)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: platform.now))
    platform.engine.device = replace(platform.engine.device, kind="cuda")
    turn = replace(user("a cat", write_clip(tmp_path / "long.mp4", 600, fps=1)), task="when")
    answer = collect(platform.engine.answer(request(QWEN, turn)))

    (asked_s,) = platform.asked_s
    assert platform.now < asked_s <= DAILY_QUOTA_S / CHARGED / 2
    assert 50 < answer.scan.frame_count < 100
    assert any("fit one call" in note.text for note in answer.started.notes)
    assert answer.finish == finish
    assert answer.scan.is_complete == (finish == "stop")
    assert ("Nothing after" in answer.text) == (finish == "time")
