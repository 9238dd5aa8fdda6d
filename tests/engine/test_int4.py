import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.support import CAT, ask, user
from vlmdemo.core.errors import UserError
from vlmdemo.engine.local.linear.fusing import fuse
from vlmdemo.engine.local.linear.integer import Int4Linear, Int8Head, Int8Linear


def weights(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 0.05


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("shape", [(16, 32), (80, 64), (1104, 1024)])
def test_int4_is_closer_to_the_weights_than_nf4(shape):
    weight = weights(*shape)
    int4 = Int4Linear.from_weight(weight)(torch.eye(shape[1])).T
    assert error(int4, weight) < error(dequantize_4bit(*quantize_4bit(weight, quant_type="nf4")), weight)


def test_groups_of_one_value_survive():
    weight = torch.tensor([0.0, 0.5]).repeat_interleave(32).repeat(16, 1)
    assert torch.equal(Int4Linear.from_weight(weight)(torch.eye(64)).T, weight)


@pytest.mark.parametrize("rows", [(128, 64, 64), (64, 32, 32)])
@pytest.mark.parametrize("later", [Int4Linear, Int8Linear])
def test_fused_layers_and_their_parts_compute_what_they_did(rows, later):
    parts, states = (
        [(later if at else Int4Linear).from_weight(weights(count, 96, seed=at)) for at, count in enumerate(rows)],
        weights(3, 96),
    )
    expected = torch.cat([part(states) for part in parts], dim=-1)
    assert torch.equal(fuse(parts)(states), expected)
    assert torch.equal(torch.cat([part(states) for part in parts], dim=-1), expected)


def test_fused_nf4_layers_are_one_product_on_weights_held_once():
    parts = [Linear4bit(128, rows, bias=False, compress_statistics=False, quant_type="nf4") for rows in (64, 32, 32)]
    for part in parts:
        part.to("cpu").support_avx512bf16_for_cpu = False
    states = weights(3, 128)
    expected, whole = torch.cat([part(states) for part in parts], dim=-1), fuse(parts)
    assert len({part.weight.untyped_storage().data_ptr() for part in parts}) == 1
    torch.testing.assert_close(whole(states), expected)
    torch.testing.assert_close(torch.cat([part(states) for part in parts], dim=-1), expected)


def test_the_head_tells_close_leaders_apart():
    weight, state = weights(1000, 64), torch.ones(64)
    weight[[3, 7]] = 0.5
    weight[3, 0] = 0.496  # 31.996 against 32, which are one number in bfloat16
    logits = Int8Head.from_weight(weight)(state)
    assert logits.argmax() == 7
    assert error(logits, weight @ state) < 0.01


@pytest.mark.parametrize("name", tiny.ALL)
def test_quantizes_the_language_model_and_its_head(whole_weights, tiny_model, logits, name):
    engine = whole_weights
    ask(engine, tiny_model(name), user("What?", CAT), max_new_tokens=1)
    full = engine.pool.models[-1].network
    answer = ask(engine, tiny_model(name), user("What?", CAT), four_bit=True, max_new_tokens=1)
    model = engine.pool.models[-1].network.model
    linear = full.language_model.named_modules(prefix=full.language_model_path)
    assert {path: type(module) for path, module in model.named_modules() if hasattr(module, "packed")} == {
        path: Int8Linear if "self_attn" in path else Int4Linear
        for path, module in linear
        if isinstance(module, torch.nn.Linear)
    } | {"lm_head": Int8Head}
    assert answer.started.precision == "4bit-int4"
    assert torch.cosine_similarity(*logits(), dim=0) > 0.8


def test_a_misshapen_tensor_is_refused(engine, tiny_model, tmp_path):
    path = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "bad") / "model.safetensors"
    tensors = {key: value[:64] if "up_proj" in key else value for key, value in load_file(path).items()}
    path.unlink()
    save_file(tensors, path)
    with pytest.raises(UserError, match="cannot be loaded"):
        ask(engine, path.parent, user("Hi"), four_bit=True)
