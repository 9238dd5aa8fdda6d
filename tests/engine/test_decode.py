"""The lean step and the graph, against transformers' own layers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests import tiny
from tests.support import CAT, ask, request, token_ids, user
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import loading
from vlmdemo.engine.local.decode import Decoder
from vlmdemo.engine.local.decode.lean import why_not_lean
from vlmdemo.engine.local.linear import onednn
from vlmdemo.settings import Settings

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


def graphed(monkeypatch, record=record_operations):
    monkeypatch.setattr(loading, "Decoder", lambda network, kv, _: Decoder(network, kv, record))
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
    kv, results = engine.pool.models[0].caches.kv, []
    length = kv.length
    for step in (decoder(engine), decoder(engine).plain):
        kv.length = length
        with torch.inference_mode():
            results.append(torch.stack([step(token, 500 + token) for token in range(5)]).float())
    assert decoder(engine).method == "lean"
    assert (results[0] - results[1]).norm() / results[1].norm() < tolerance


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_onednn_gives_the_same_answer(tiny_model, logits, monkeypatch, name):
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


def test_fused_weights_are_held_once(engine, tiny_model):
    ask(engine, tiny_model("isaac"), user("Hi"))
    attention = engine.pool.models[-1].network.language_model.layers[0].self_attn
    assert len({part.weight.untyped_storage().data_ptr() for part in (attention.q_proj, attention.v_proj)}) == 1


@pytest.mark.parametrize("name", DENSE)
def test_a_graph_recorded_ahead_gives_the_same_answer(engine, tiny_model, logits, monkeypatch, name):
    expected = token_ids(ask(engine, tiny_model(name), user("What?", CAT), budget=64)), logits()
    replaying = graphed(monkeypatch)
    list(replaying.prepare(request(tiny_model(name), user("", CAT), budget=64)))
    assert decoder(replaying).method == "graph"
    assert token_ids(ask(replaying, tiny_model(name), user("What?", CAT), budget=64)) == expected[0]
    assert decoder(replaying).method == "graph"
    torch.testing.assert_close(logits(), expected[1], atol=2e-4, rtol=0)


def test_recording_waits_for_the_first_words_and_follows_a_growing_cache(engine, tiny_model, monkeypatch):
    asked = request(tiny_model("qwen3_vl"), user("Hi"), max_new_tokens=320)
    expected = [event.id for event in engine.answer(asked) if hasattr(event, "id")]
    replaying = graphed(monkeypatch)
    steps = [(event.id, decoder(replaying).method) for event in replaying.answer(asked) if hasattr(event, "id")]
    ids, methods = map(list, zip(*steps, strict=True))
    assert ids == expected
    assert methods[:34] == ["lean"] * 33 + ["graph"]
    assert (methods.count("lean") > 33, methods[-1]) == (True, "graph")


def refusing(step, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def stuck(step, device):
    logits = step()
    return lambda: logits


@pytest.mark.parametrize(("record", "reason"), [(refusing, "not permitted"), (stuck, "off the plain step's")])
def test_a_failed_graph_falls_back_with_its_reason(engine, tiny_model, monkeypatch, caplog, record, reason):
    expected = token_ids(ask(engine, tiny_model("isaac"), user("Hi"), max_new_tokens=80))
    falling = graphed(monkeypatch, record)
    assert token_ids(ask(falling, tiny_model("isaac"), user("Hi"), max_new_tokens=80)) == expected
    assert decoder(falling).method == "plain"
    assert caplog.text.count(reason) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize(("dtype", "four_bit"), [("float32", False), ("auto", False), ("auto", True)])
def test_a_cuda_graph_passes_its_check_and_decodes(tiny_model, name, dtype, four_bit):
    engines = [Engine(Settings(device="cuda:0", dtype=dtype, cuda_graphs=graphs)) for graphs in (False, True)]
    turn, options = user("What?", CAT), {"four_bit": four_bit, "budget": 64}
    list(engines[1].prepare(request(tiny_model(name), turn, **options)))
    eager, replayed = (token_ids(ask(each, tiny_model(name), turn, **options)) for each in engines)
    assert [decoder(each).method for each in engines] == ["lean", "graph"]
    assert replayed == eager if dtype == "float32" else len(replayed) == len(eager)
