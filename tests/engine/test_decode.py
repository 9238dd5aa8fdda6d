"""The lean step and the graph, against transformers' own layers."""

import warnings
from itertools import groupby

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests import tiny
from tests.support import CAT, ask, collect, request, token_ids, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import loading
from vlmdemo.engine.local.decode import checks
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.decode.graph import GraphStep, round_up_length
from vlmdemo.engine.local.decode.lean import LeanStep, Row, why_not_lean
from vlmdemo.engine.local.linear import onednn

DENSE = [name for name in tiny.ALL if name != "qwen3_vl_moe"]


def record_operations(step, device):
    """What a CUDA graph does: no Python runs again, only the same operations on the same memory."""
    tape = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            assert "item" not in str(operation), "a graph cannot read a number back"
            assert "lift_fresh" not in str(operation), "nor copy one in"
            tape.append((operation, arguments, options or {}, operation(*arguments, **options or {})))
            return tape[-1][-1]

    with Recording():
        logits = step()

    def replay():
        fresh = {}
        for operation, arguments, options, result in tape:
            arguments, options = tree_map(lambda each, now=fresh: now.get(id(each), each), (arguments, options))
            fresh |= zip(map(id, tree_leaves(result)), tree_leaves(operation(*arguments, **options)), strict=True)
        return fresh[id(logits)]

    return replay


def graphed(monkeypatch, record=record_operations, graph_s=1):
    """An ungraphed step is said to take 2 s."""
    monkeypatch.setattr(loading, "Decoder", lambda *arguments: Decoder(*arguments[:-1], record))
    monkeypatch.setattr(checks, "measure_seconds", lambda step, rows: graph_s if isinstance(step, GraphStep) else 2)
    return Engine(Settings(device="cpu", stop_on_repeat=False))


def decoder(engine):
    return engine.pool.models[-1].decoder


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize(
    ("settings", "four_bit", "tolerance"),
    [
        ({}, False, 1e-4),
        ({}, True, 0.03),
        ({"four_bit_method": "nf4"}, True, 0.03),
        ({"dtype": "bfloat16"}, False, 0.08),
    ],
    ids=["float32", "int4", "nf4", "bfloat16"],
)
def test_the_lean_step_gives_the_plain_steps_logits(tiny_model, name, settings, four_bit, tolerance):
    engine = Engine(Settings(device="cpu", **settings))
    ask(engine, tiny_model(name), user("What?", CAT), four_bit=four_bit)
    rows = [Row(engine.pool.models[0].caches.prefixes.idle, 0, 500)]
    with torch.inference_mode():
        assert checks.measure_error(decoder(engine), decoder(engine).plain_step, rows) < tolerance
    assert decoder(engine).method == "lean"
    assert decoder(engine).measure_errors()["lean"] < tolerance


def test_one_sequence_of_a_small_model_steps_with_numpy_and_a_gate_may_overflow(tiny_model, whole_weights, monkeypatch):
    ask(whole_weights, tiny_model("idefics3"), user("What?", CAT))
    model = whole_weights.pool.models[-1]
    model.network.language_model.layers[0].mlp.gate_proj.weight.mul_(1e4)  # exp(-gate) is then infinite.
    monkeypatch.delattr(LeanStep, "forward")
    rows = [Row(model.caches.prefixes.idle, 0, 500)]
    with torch.inference_mode(), warnings.catch_warnings(action="error"):
        assert checks.measure_error(model.decoder, model.decoder.plain_step, rows) < 1e-4


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_onednn_gives_the_same_answer(tiny_model, whole_weights, logits, monkeypatch, name):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    results = []
    for chosen in (False, True):
        monkeypatch.setattr(onednn, "is_faster", lambda chosen=chosen: chosen)
        engine = Engine(Settings(device="cpu"))
        ask(engine, tiny_model(name), user("What?", CAT))
        assert isinstance(engine.pool.models[0].network.model.lm_head, onednn.OneDnnLinear) == chosen
        results.append(logits())
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_experts_and_adapters_keep_the_plain_step(tiny_model):
    engine = Engine(Settings(device="cpu"))
    ask(engine, tiny_model("qwen3_vl_moe"), user("Hi"))
    assert decoder(engine).method == "plain"
    ask(engine, tiny_model("qwen3_vl"), user("Hi"))
    network = engine.pool.models[-1].network
    mlp = network.language_model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    assert why_not_lean(network) == "its mlp.up_proj is a Sequential"


def test_fused_weights_are_held_once(whole_weights, tiny_model):
    engine = whole_weights
    ask(engine, tiny_model("isaac"), user("Hi"))
    attention = engine.pool.models[-1].network.language_model.layers[0].self_attn
    assert len({part.weight.untyped_storage().data_ptr() for part in (attention.q_proj, attention.v_proj)}) == 1


@pytest.mark.parametrize("name", DENSE)
def test_a_graph_recorded_ahead_gives_the_same_answer(engine, tiny_model, logits, monkeypatch, name):
    expected = token_ids(ask(engine, tiny_model(name), user("What?", CAT), budget=64)), logits()
    replaying = graphed(monkeypatch)
    list(replaying.prefetch(request(tiny_model(name), user("", CAT), budget=64)))
    assert all(graphs := list(replaying.pool.models[0].caches.shared.graphs.values())) and graphs
    assert token_ids(ask(replaying, tiny_model(name), user("What?", CAT), budget=64)) == expected[0]
    assert decoder(replaying).method == "graph"
    torch.testing.assert_close(logits(), expected[1], atol=2e-4, rtol=0)


def steps_of(engine, asked):
    steps = [(event.id, decoder(engine).method) for event in engine.answer(asked) if hasattr(event, "id")]
    return map(list, zip(*steps, strict=True))


def test_recording_waits_for_the_first_words_and_a_graph_reads_no_more_than_its_bucket(
    engine, tiny_model, monkeypatch, lockstep
):
    asked = request(tiny_model("qwen3_vl"), user("Hi" * 200), max_new_tokens=160)
    replaying = graphed(monkeypatch)
    ids, methods = steps_of(replaying, asked)
    assert ids == token_ids(collect(engine.answer(asked)))
    assert [method for method, _ in groupby(methods)] == ["lean", "graph"] * 2
    assert methods.index("graph") == 33
    assert list(replaying.pool.models[0].caches.shared.graphs) == [(1, 512), (1, 768)]
    assert set(list(steps_of(replaying, request(asked.model, user("Short"))))[1][1:]) == {"graph"}


def test_lengths_are_padded_by_a_third_at_most():
    assert [round_up_length(n) for n in (1, 512, 513, 769, 3000, 32_001)] == [512, 512, 768, 1024, 3072, 32_768]


def test_a_graph_that_is_slower_is_not_used(tiny_model, monkeypatch, lockstep):
    replaying = graphed(monkeypatch, graph_s=3)
    _, methods = steps_of(replaying, request(tiny_model("isaac"), user("Hi"), max_new_tokens=40))
    assert set(methods) == {"lean"}
    assert replaying.pool.models[0].caches.shared.graphs == {(1, 512): None}


def test_after_a_lack_of_memory_recording_is_tried_again(tiny_model, monkeypatch, lockstep):
    failures = [torch.OutOfMemoryError("CUDA out of memory")] * 4

    def record(step, device):
        if failures:
            raise failures.pop()
        return record_operations(step, device)

    monkeypatch.setattr("vlmdemo.engine.local.decode.decoder._STEPS_BEFORE_RETRY", 2)
    _, methods = steps_of(graphed(monkeypatch, record), request(tiny_model("isaac"), user("Hi"), max_new_tokens=60))
    assert [method for method, _ in groupby(methods)] == ["lean", "graph"]


def test_a_lean_step_that_is_wrong_gives_way_to_the_plain_one(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("vlmdemo.engine.local.decode.lean.silu", torch.relu)
    ask(falling := graphed(monkeypatch), tiny_model("isaac"), user("Hi"), max_new_tokens=40)
    assert decoder(falling).method == "plain"
    assert "the lean one is" in caplog.text


def refusing(step, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def stuck(step, device):
    logits = step()
    return lambda: logits


@pytest.mark.parametrize(("record", "reason"), [(refusing, "not permitted"), (stuck, "off the ungraphed step's")])
def test_a_failed_graph_falls_back_with_its_reason(engine, tiny_model, monkeypatch, caplog, record, reason):
    expected = token_ids(ask(engine, tiny_model("isaac"), user("Hi"), max_new_tokens=80))
    falling = graphed(monkeypatch, record)
    assert token_ids(ask(falling, tiny_model("isaac"), user("Hi"), max_new_tokens=80)) == expected
    assert decoder(falling).method == "lean"
    assert caplog.text.count(reason) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize(("dtype", "four_bit"), [("float32", False), ("auto", False), ("auto", True)])
def test_a_cuda_graph_passes_its_check_and_decodes(tiny_model, monkeypatch, name, dtype, four_bit):
    monkeypatch.setattr(checks, "measure_seconds", lambda step, rows: not isinstance(step, GraphStep))
    engines = [Engine(Settings(device="cuda:0", dtype=dtype, cuda_graphs=graphs)) for graphs in (False, True)]
    turn, options = user("What?", CAT), {"four_bit": four_bit, "budget": 64}
    list(engines[1].prefetch(request(tiny_model(name), turn, **options)))
    eager, replayed = (token_ids(ask(each, tiny_model(name), turn, **options)) for each in engines)
    assert [decoder(each).method for each in engines] == ["lean", "graph"]
    assert replayed == eager if dtype == "float32" else len(replayed) == len(eager)
    assert engines[1].pool.models[-1].decoder.measure_errors()["graph"] < 0.08  # for several rows
