"""Checkpoints that are published quantized."""

import json

import pytest
import torch

from tests import tiny
from tests.support import CAT, SMOLVLM, ask, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.run import _list_libraries

EVERY_LAYER = r"^(?!.*(embed_tokens|pos_embed|position|wte|patch_embed|lm_head))"


def distance(engine, logits, folder, rounded):
    """Of the first logits from those of a plain checkpoint with the same values."""
    answer = ask(engine, folder, user("What?", CAT), budget=64, max_new_tokens=3)
    got = logits()[0]
    ask(engine, rounded, user("What?", CAT), budget=64, max_new_tokens=1)
    assert len(answer.tokens) == 3
    return answer, float((got - (expected := logits()[0])).norm() / expected.norm())


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.quick("qwen3_vl")
def test_nf4_runs_in_any_dtype_whatever_it_was_saved_from(tiny_model, tmp_path, logits, name, dtype):
    folder = tiny.in_bitsandbytes(tiny_model(name), tmp_path / "nf4", rounded=tmp_path / "rounded")
    answer, off = distance(Engine(Settings(device="cpu", dtype=dtype)), logits, folder, tmp_path / "rounded")
    assert answer.started.precision == "4bit-nf4", off
    assert off < 0.05, off


@pytest.mark.parametrize("skipped", [["visual", "lm_head"], ["merger", "multi_modal_projector"], ["mlp"], []], ids=str)
def test_the_tensors_say_what_is_quantized_and_not_the_skip_list(engine, tiny_model, tmp_path, logits, skipped):
    source, layers = tiny_model("qwen3_vl"), tiny.DECODER_LAYERS + r"(0|1\.self_attn)\."  # as unsloth picks them
    folder = tiny.in_bitsandbytes(source, tmp_path / "nf4", layers, skipped=skipped, rounded=tmp_path / "rounded")
    assert distance(engine, logits, folder, tmp_path / "rounded")[1] < 0.02


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"layers": EVERY_LAYER}, "4bit-nf4"),
        ({"kind": "fp4"}, "4bit-fp4"),
        ({"storage": "bfloat16"}, "4bit-nf4"),
        ({"kind": "int8"}, "8bit-bitsandbytes"),
    ],
    ids=["the tower too", "fp4", "packed in bfloat16", "8-bit"],
)
@pytest.mark.quick("molmo2")
def test_other_forms_of_bitsandbytes(engine, tiny_model, tmp_path, logits, name, options, precision):
    folder = tiny.in_bitsandbytes(tiny_model(name), tmp_path / "packed", rounded=tmp_path / "rounded", **options)
    answer, off = distance(engine, logits, folder, tmp_path / "rounded")
    assert answer.started.precision == precision, off
    assert off < 0.1, off


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_fp8_is_labelled_and_sized_as_it_runs(whole_weights, tiny_model, tmp_path, logits, name):
    engine = whole_weights
    folder = tiny.in_fp8(tiny_model(name), tmp_path / "fp8", tmp_path / "rounded")
    foreseen = engine.pool.estimate_weights_bytes(resolve(str(folder)), False)
    answer, off = distance(engine, logits, folder, tmp_path / "rounded")
    assert answer.started.precision == "float32", off
    assert off < 1e-4, off
    assert foreseen == pytest.approx(answer.started.weights_bytes, rel=0.01)
    assert "stored in FP8 and run in float32" in answer.started.notes[-1].text


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
    ],
)
def test_a_format_that_cannot_run_is_refused_before_the_download(engine, fake_hub, tiny_model, tmp_path, config, name):
    model = "someone/Qwen3-VL-8B-Instruct-Small"
    fake_hub.folders[model] = tiny.rewritten(tiny_model("qwen3_vl"), tmp_path / "q", {"a": torch.ones(1)}, **config)
    with pytest.raises(UserError, match=f"quantized with {name}.*Choose Qwen/Qwen3-VL-8B-Instruct and switch on 4-bit"):
        ask(engine, model, user("Hi"))
    assert "model.safetensors" not in fake_hub.fetched


@pytest.mark.weights
@pytest.mark.slow
def test_smolvlm_saved_in_nf4_from_bfloat16_answers(tmp_path):
    saving = Engine(Settings(device="cpu", dtype="bfloat16", four_bit_method="nf4"))
    ask(saving, SMOLVLM, user("Hi"), four_bit=True, max_new_tokens=1)
    folder = tiny.save_quantized(saving.pool.models[0].network.model, resolve(SMOLVLM).folder, tmp_path / "nf4")
    assert (
        json.loads((folder / "config.json").read_text())["quantization_config"]["bnb_4bit_compute_dtype"] == "bfloat16"
    )
    answer = ask(Engine(Settings(device="cpu")), folder, user("What animal is this?", CAT), budget=64)
    assert answer.started.precision == "4bit-nf4", answer.text
    assert "cat" in answer.text.lower(), answer.text


@pytest.mark.parametrize(
    ("precision", "is_recorded"),
    [("4bit-nf4", True), ("4bit-fp4", True), ("8bit-bitsandbytes", True), ("4bit-int4", False), ("float32", False)],
)
def test_the_version_of_bitsandbytes_is_recorded_whenever_it_runs_the_model(precision, is_recorded):
    assert ("bitsandbytes" in _list_libraries(precision, has_adapter=False)) == is_recorded
