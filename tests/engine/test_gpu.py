"""What only a real GPU can show: its kernels, its graphs and its memory. The checkpoints are tiny and random."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import tiny
from tests.engine.pretend_gpu.scenarios import conversation
from tests.engine.test_adapters import EVERY_PROJECTION, write_adapter
from tests.engine.test_fields import OPTIONS as FIELD_OPTIONS
from tests.support import CAT, COFFEE, ask, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.checkpoints import use_entries
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode import checks
from vlmdemo.engine.local.decode.graph import GraphStep

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu_engine(monkeypatch):
    """Returns a function that makes an engine on the GPU, which keeps every graph that is right."""
    monkeypatch.setattr(checks, "measure_seconds", lambda step, rows: not isinstance(step, GraphStep))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that float32 can be compared with the CPU
    return lambda **settings: Engine(Settings(device="cuda:0", stop_on_repeat=False, **settings))


@pytest.mark.parametrize("name", tiny.ALL)
def test_in_float32_every_kind_of_request_gives_the_tokens_of_the_cpu(engine, gpu_engine, tiny_model, clip_path, name):
    on_cpu, _, cpu_attention = conversation(engine, tiny_model(name), clip_path)
    on_gpu, _, gpu_attention = conversation(gpu_engine(dtype="float32"), tiny_model(name), clip_path)
    for kind in on_cpu:
        assert token_ids(on_gpu[kind]) == token_ids(on_cpu[kind]), kind
    assert gpu_attention.weights[0] == pytest.approx(cpu_attention.weights[0], abs=1e-4)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize(("dtype", "four_bit"), [("bfloat16", False), ("float16", False), ("bfloat16", True)])
def test_every_kind_of_request_runs_in_each_precision(gpu_engine, tiny_model, clip_path, name, dtype, four_bit):
    answers, method, _ = conversation(gpu_engine(dtype=dtype), tiny_model(name), clip_path, four_bit)
    assert method == "graph"
    assert [len(answer.tokens) for answer in answers.values()] == [40, 8, 8, 8]
    assert answers["follow-up"].started.reused_tokens > 0


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_answers_that_share_a_graph_have_the_tokens_that_they_have_alone(gpu_engine, tiny_model, batches, name):
    questions = [user("Tell me more. " * count, *[CAT] * (count % 2)) for count in range(1, 7)]

    def answer(engine, question):
        return token_ids(ask(engine, tiny_model(name), question, budget=64, max_new_tokens=300))

    ungraphed = gpu_engine(dtype="float32", cuda_graphs=False)
    alone = [answer(ungraphed, question) for question in questions]
    graphed = gpu_engine(dtype="float32")
    with ThreadPoolExecutor(len(questions)) as threads:
        together = list(threads.map(lambda question: answer(graphed, question), questions))
    assert together == alone
    assert any(rows > 1 and method == "graph" for rows, method in batches)


def test_loading_other_models_does_not_disturb_a_recording(gpu_engine, tiny_model, caplog):
    engine = gpu_engine(dtype="float32")
    question = user("Hi")
    expected = ask(gpu_engine(dtype="float32", cuda_graphs=False), tiny_model("isaac"), question, max_new_tokens=900)

    def load_others():
        for name in ("qwen3_vl", "molmo2", "idefics3"):
            for four_bit in (False, True):
                ask(engine, tiny_model(name), user("What?", COFFEE), budget=64, four_bit=four_bit, max_new_tokens=40)

    with ThreadPoolExecutor(1) as threads:
        others = threads.submit(load_others)
        while not others.done():
            answer = ask(engine, tiny_model("isaac"), question, max_new_tokens=900)
            assert token_ids(answer) == token_ids(expected)
        others.result()
    assert "CUDA graph" not in caplog.text


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_fields_are_held_to_their_schema(gpu_engine, tiny_model, name):
    answer = ask(gpu_engine(), tiny_model(name), user("What?", CAT), **FIELD_OPTIONS, temperature=1.5, seed=1)
    assert json.loads(answer.text).keys() == {"name", "tags"}


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter_changes_the_answer(gpu_engine, tiny_model, tmp_path, name, four_bit):
    write_adapter(tiny_model(name), tmp_path, EVERY_PROJECTION)
    entries = (ModelEntry("tuned", tiny_model(name), adapter=str(tmp_path)),)
    use_entries(entries)
    engine = gpu_engine(entries=entries)
    tuned = ask(engine, "tuned", user("What?", CAT), budget=64, four_bit=four_bit)
    base = ask(engine, tiny_model(name), user("What?", CAT), budget=64, four_bit=four_bit)
    assert token_ids(tuned) != token_ids(base)


def test_running_out_of_memory_is_a_clear_error_and_the_next_request_works(gpu_engine, tiny_model):
    engine, model = gpu_engine(dtype="float32"), tiny_model("qwen3_vl")
    expected = ask(engine, model, user("Hi"))
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + 2**21
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(UserError, match="memory"):
            ask(engine, model, user("What?", *[CAT, COFFEE] * 4), user("Go on. " * 4000), budget="released")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert token_ids(ask(engine, model, user("Hi"))) == token_ids(expected)


def test_an_unloaded_model_leaves_nothing_on_the_card(gpu_engine, tiny_model, clip_path):
    engine, held = gpu_engine(), []
    for _ in range(3):  # The first round sets up the libraries' workspaces, which stay.
        conversation(engine, tiny_model("qwen3_vl"), clip_path)
        engine.pool.keep_most_recent(0)
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]
