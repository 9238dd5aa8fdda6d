import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from tests import tiny
from tests.support import CAT, COFFEE, ask, assistant, user
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.molmo2 import FAMILY
from vlmdemo.families.plan import plan


@pytest.mark.parametrize("nested", [False, True])
def test_loads_4bit_made_from_the_hubs_own_code(engine, tiny_model, tmp_path, logits, nested):
    """There the fused projections are quantized whole, and the skip list has the old names."""
    stored = load_file(f"{tiny_model('molmo2')}/model.safetensors")
    packed, rounded = dict(stored), dict(stored)
    for name, weight in stored.items():
        if name.startswith("model.transformer.blocks") and weight.ndim == 2:
            packed[name], state = quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
            packed |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
            rounded[name] = dequantize_4bit(packed[name], state)
    for folder, tensors in {"packed": packed, "rounded": rounded}.items():
        shutil.copytree(tiny_model("molmo2"), tmp_path / folder)
        save_file(tensors, tmp_path / folder / "model.safetensors")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype="float16",
        llm_int8_skip_modules=["vision_backbone", "lm_head"],
    )
    tiny.edit_json(tmp_path / "packed" / "config.json", quantization_config=config.to_dict())
    for folder in ("packed", "rounded"):
        ask(engine, tmp_path / folder, user("What?", CAT), max_new_tokens=1)
    torch.testing.assert_close(*logits(), atol=1e-3, rtol=0)


def test_loads_double_quantization_saved_by_transformers(engine, tiny_model, tmp_path):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=list(FAMILY.kept_out_of_4bit)
    )
    model = AutoModelForImageTextToText.from_pretrained(
        tiny_model("molmo2"), quantization_config=config, device_map="cpu"
    )
    answer = ask(engine, tiny.save_quantized(model, tiny_model("molmo2"), tmp_path / "fp4"), user("Hi"))
    assert answer.started.precision == "4bit-fp4"
    for name in ("self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"):
        path = f"model.language_model.layers.1.{name}"
        weights = (each.get_submodule(path).weight for each in (model, engine.pool.models[-1].network.model))
        torch.testing.assert_close(*(dequantize_4bit(weight.data, weight.quant_state) for weight in weights))


def test_stills_are_timed_by_their_number_in_the_whole_conversation(tiny_model, clip_path):
    checkpoint = resolve(tiny_model("molmo2"))
    prompter = checkpoint.family.prompter(checkpoint.folder)
    turns = [user("One", CAT), assistant("Yes."), user("Two", COFFEE, clip_path)]
    visuals = plan(checkpoint.geometry, [item for turn in turns for item in turn.media], 800)
    text = prompter.tokenizer.decode(prompter.build(turns, visuals).ids)
    assert "user\nFrames of one video: image 3 at 0.0 s, image 4 at 2.4 s.\nTwo<|im_end|>" in text
    assert text.startswith("<|im_end|>Image 1<low_res_im_start>")


def test_bos_is_not_doubled_when_the_template_writes_it(tiny_model):
    prompter = FAMILY.prompter(resolve(tiny_model("molmo2")).folder)
    before = prompter.build([user("Hi")], []).ids
    prompter.processor.chat_template = "<|im_end|>" + prompter.template
    assert prompter.build([user("Hi")], []).ids == before
