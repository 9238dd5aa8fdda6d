"""The engine's CUDA branches, unchanged."""

import json
from operator import le

import pytest

from tests import tiny
from tests.engine.pretend_gpu import scenarios
from tests.engine.pretend_gpu.cuda import L4, T4
from tests.engine.test_adapters import EVERY_PROJECTION, write_adapter
from tests.engine.test_fields import OPTIONS as FIELD_OPTIONS
from tests.support import CAT, ask, token_ids, user
from vlmdemo.core.settings import ModelEntry
from vlmdemo.engine.checkpoints import resolve

pytestmark = [pytest.mark.pretend_gpu, pytest.mark.quick("qwen3_vl")]

# For one token of the lean step and of the graph. The plain step's are transformers' to change.
MOST_OPERATIONS = {"qwen3_vl": (58, 10), "molmo2": (53, 10), "idefics3": (49, 10), "isaac": (57, 10)}


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("capability", "four_bit", "precision"), [(L4, False, "bfloat16"), (T4, False, "float16"), (L4, True, "4bit-nf4")]
)
def test_every_kind_of_request(on_gpu, tiny_model, clip_path, name, capability, four_bit, precision):
    answers, method, attention = on_gpu(
        scenarios.converse, tiny_model(name), clip_path, four_bit, capability=capability
    )
    if (name, precision) == ("molmo2", "float16"):
        precision = "float32"  # it overflows in float16
    assert {(each.started.device, each.started.precision) for each in answers.values()} == {("Pretend GPU", precision)}
    assert [len(each.tokens) for each in answers.values()] == [40, 8, 8, 8]
    assert method == "graph"
    assert answers["follow-up"].started.reused_tokens > 0
    assert len(attention.weights[0]) == answers["image"].started.visual_tokens


@pytest.mark.parametrize("name", tiny.ALL)
def test_in_float32_the_tokens_are_those_of_the_cpu(on_gpu, engine, tiny_model, clip_path, name):
    here, _, _ = scenarios.conversation(engine, tiny_model(name), clip_path)
    there, _, _ = on_gpu(scenarios.converse, tiny_model(name), clip_path, dtype="float32")
    assert list(map(token_ids, there.values())) == list(map(token_ids, here.values()))


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter(on_gpu, tiny_model, tmp_path, name, four_bit):
    write_adapter(tiny_model(name), tmp_path, EVERY_PROJECTION)
    entries = (ModelEntry("tuned", tiny_model(name), adapter=str(tmp_path)),)
    answer, devices = on_gpu(scenarios.answer, "tuned", four_bit, entries=entries)
    assert len(answer.tokens) == 8
    assert devices == {"cuda:0"}


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_model_spread_over_two_gpus(on_gpu, engine, tiny_model, name):
    expected = ask(engine, tiny_model(name), user("What?", CAT), budget=64)
    in_float32 = engine.pool.estimate_weights_bytes(resolve(tiny_model(name)), False)  # a CPU holds less, in 16 bits
    machine = {"count": 2, "free_bytes": int(in_float32 * 0.9), "dtype": "float32"}
    answer, devices = on_gpu(scenarios.answer, tiny_model(name), **machine)
    assert token_ids(answer) == token_ids(expected)
    assert devices == {"cuda:0", "cuda:1"}


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_what_a_token_costs(on_gpu, tiny_model, name):
    costs = {step: on_gpu(scenarios.cost_of_a_step, tiny_model(name), step) for step in ("plain", "lean", "graph")}
    operations, syncs = ([cost[at].total() for cost in costs.values()] for at in (0, 1))
    assert costs["graph"][0]["graph"] == 1
    assert all(map(le, operations[1:], MOST_OPERATIONS[name])), operations
    assert syncs[1:] == [1, 1], costs
    assert operations[0] > operations[1] > operations[2] > syncs[2] > 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 1}])
def test_fields_are_held_to_their_schema(on_gpu, tiny_model, sampling):
    text = on_gpu(scenarios.answer_text, tiny_model("qwen3_vl"), **FIELD_OPTIONS, **sampling)
    assert json.loads(text).keys() == {"name", "tags"}


def test_sampling_stays_on_the_gpu(on_gpu, tiny_model):
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
    greedy, sampled = (on_gpu(scenarios.cost_of_a_step, tiny_model("qwen3_vl"), "lean", **o) for o in ({}, sampling))
    assert sampled[1] == greedy[1]


@pytest.mark.parametrize("step", ["lean", "graph"])
def test_a_shared_step_waits_for_the_gpu_once(on_gpu, tiny_model, step):
    operations, syncs = on_gpu(
        scenarios.cost_of_a_step, tiny_model("qwen3_vl"), step, 3, temperature=0.7, top_p=1.0, top_k=0
    )
    # that one is for the runners-up
    assert syncs.total() == 1
    assert operations["topk"] == 1
    assert operations["sort"] == 0


def test_the_latest_conversation_may_use_free_memory_unless_a_limit_was_set(on_gpu, tiny_model):
    reused, visual, cudnn = on_gpu(scenarios.over_the_cache_limit, tiny_model("molmo2"))
    assert reused > visual
    assert cudnn is False
    assert on_gpu(scenarios.over_the_cache_limit, tiny_model("molmo2"), cache_gb=1)[0] == 0


@pytest.mark.parametrize("how", ["longer prompt", "unloading", "slower graph"])
def test_dropping_one_models_graph_does_not_damage_anothers(on_gpu, tiny_model, how):
    before, after = on_gpu(scenarios.drop_the_other_models_graph, tiny_model("isaac"), tiny_model("qwen3_vl"), how)
    assert after == before
    assert after[1] == "graph"


def test_a_spoilt_capture_leaves_the_side_stream(on_gpu, tiny_model):
    method, stream = on_gpu(scenarios.spoil_a_capture, tiny_model("isaac"))
    assert method == "lean"
    assert stream is None


def test_attention_scores_are_not_rounded_to_16_bits(on_gpu):
    assert on_gpu(scenarios.measure_attention_error) < 0.005


@pytest.mark.parametrize("count", [1, 2])
def test_a_prompt_must_fit_on_the_card_that_holds_the_model(on_gpu, tiny_model, count):
    assert "Lower the budget" in on_gpu(scenarios.ask_with_room_for, tiny_model("qwen3_vl"), 1000, 1500, count)
    assert on_gpu(scenarios.ask_with_room_for, tiny_model("qwen3_vl"), 1000, 500, count) == "length"


def test_a_request_waits_for_room_on_its_models_card(on_gpu, tiny_model):
    assert on_gpu(scenarios.run_two_with_room_for_one, tiny_model("qwen3_vl")) == 1


@pytest.mark.slow
def test_the_doctor_checks_the_graph_and_nf4(on_gpu):
    status, printed = on_gpu(scenarios.command, "doctor", "--json")
    checks = {line["check"]: line["detail"] for line in map(json.loads, printed.splitlines()) if line["ok"]}
    assert status == 0, printed
    assert checks["dtype"] == "bfloat16; 4-bit is nf4", printed
    assert sum("the graph step is" in detail for detail in checks.values()) == 8
