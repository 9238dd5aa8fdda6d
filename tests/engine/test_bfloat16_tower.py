"""The vision tower's matrix products in bfloat16. torch emulates them on a processor that has no such instructions."""

import pytest
import torch

from tests import tiny
from tests.support import CAT, SMOLVLM, ask, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.linear import bfloat16
from vlmdemo.engine.local.linear.bfloat16 import Bfloat16Linear, is_faster


@pytest.fixture
def fast_processor(monkeypatch):
    monkeypatch.setattr(bfloat16, "is_faster", lambda: True)


def list_converted_layers(module):
    return [layer for layer in module.modules() if isinstance(layer, Bfloat16Linear)]


@pytest.mark.parametrize("name", tiny.ALL)
def test_it_rounds_only_the_tower_and_float32_rounds_nothing(fast_processor, monkeypatch, tiny_model, logits, name):
    monkeypatch.setattr(bfloat16, "_MIN_WIDTH", 1)  # The tiny towers are narrower than any released one.
    answers, first_logits, networks = {}, {}, {}
    for dtype in ("float32", "auto"):
        engine = Engine(Settings(device="cpu", dtype=dtype, bfloat16_tower=True))
        answers[dtype] = ask(engine, tiny_model(name), user("What?", CAT), budget=64, max_new_tokens=1)
        first_logits[dtype] = logits()
        networks[dtype] = engine.pool.models[0].network

    assert not list_converted_layers(networks["float32"].model)
    assert list_converted_layers(networks["auto"].model)
    assert not list_converted_layers(networks["auto"].language_model)
    error = (first_logits["auto"] - first_logits["float32"]).norm() / first_logits["float32"].norm()
    assert 0 < error < 0.02
    assert answers["auto"].started.weights_bytes < answers["float32"].started.weights_bytes
    assert answers["auto"].started.precision == answers["float32"].started.precision


def test_it_is_off_unless_it_is_asked_for_and_faster(monkeypatch, caplog):
    monkeypatch.setattr(bfloat16, "is_faster", lambda: True)
    assert not find_device(Settings(device="cpu")).uses_bfloat16_tower
    monkeypatch.setattr(bfloat16, "is_faster", lambda: False)
    assert not find_device(Settings(device="cpu", bfloat16_tower=True)).uses_bfloat16_tower
    assert "this processor would be slower" in caplog.text


@pytest.mark.weights(SMOLVLM)
@pytest.mark.parametrize("four_bit", [False, True])
def test_a_real_tower_still_sees_the_cat(fast_processor, four_bit):
    engine = Engine(Settings(device="cpu", bfloat16_tower=True))
    answer = ask(engine, SMOLVLM, user("What animal is this?", CAT), budget=64, max_new_tokens=12, four_bit=four_bit)
    assert len(list_converted_layers(engine.pool.models[0].network.model)) == 12 * 6  # Blocks, and layers in each.
    assert "cat" in answer.text.lower()


@pytest.mark.parametrize(
    ("is_amd", "capabilities", "expected"),
    [
        (True, {"avx512_bf16": True}, True),  # Zen 4 and later
        (True, {"avx512_bf16": False}, False),
        (False, {"avx512_bf16": True, "amx_bf16": True}, True),  # Sapphire Rapids and later
        (False, {"avx512_bf16": True, "amx_bf16": False}, False),  # The same, where the host hides AMX
        (False, {"bf16": True}, False),  # Arm, on which nothing has been measured
    ],
)
def test_which_processors_are_faster_with_it(monkeypatch, is_amd, capabilities, expected):
    monkeypatch.setattr(bfloat16, "is_amd", lambda: is_amd)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert is_faster.__wrapped__() is expected
