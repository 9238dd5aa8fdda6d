"""16-bit weights under float32 arithmetic."""

import pytest
import torch

from tests.support import CAT, ask, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.linear import half

pytestmark = pytest.mark.skipif(not half.is_available(), reason="this processor or torch has no such kernel")


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_they_take_less_memory_and_give_the_same_logits(tiny_model, logits, request, name):
    engine = Engine(Settings(device="cpu"))
    small, got = ask(engine, tiny_model(name), user("What?", CAT)), logits()
    whole = ask(request.getfixturevalue("whole_weights"), tiny_model(name), user("What?", CAT))
    torch.testing.assert_close(got, logits(), atol=2e-4, rtol=0)
    assert isinstance(engine.pool.models[0].network.model.lm_head, half.HalfLinear)
    assert small.started.weights_bytes < whole.started.weights_bytes


@pytest.mark.parametrize(("value", "halved"), [(0.5, True), (0.1, False), (2.0**17, False)])
def test_a_layer_that_16_bits_would_change_stays_as_it_is(value, halved):
    model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(4, 4, bias=False)}).requires_grad_(False)
    model.lm_head.weight.fill_(value)
    expected = model.lm_head(torch.ones(4))
    half.pack_in_float16(model, model)
    assert isinstance(model.lm_head, half.HalfLinear) == halved
    torch.testing.assert_close(model.lm_head(torch.ones(4)), expected)


def test_without_the_kernel_nothing_fails(monkeypatch):
    monkeypatch.setattr(torch.ops, "quantized", object())
    assert half.is_available.__wrapped__() is False
