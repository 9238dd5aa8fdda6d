import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import reference, tiny
from tests.fake_hub import COMMIT
from tests.support import CAT, ask, token_ids, user
from vlmdemo.api.calls import stream_answers
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine

pytestmark = pytest.mark.quick("qwen3_vl")

RANK = 4


def write_adapter(base, folder, pattern):
    """Random, for the layers that match, named as the checkpoint's own file names them. Returns what each one adds."""
    tensors, changes, random = {}, {}, torch.Generator().manual_seed(0)
    for name, weight in load_file(f"{base}/model.safetensors").items():
        if re.search(pattern, name) and weight.ndim == 2:
            a, b = (
                torch.randn(shape, generator=random) / 4 for shape in ((RANK, weight.shape[1]), (len(weight), RANK))
            )
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
            changes[name] = b @ a
    assert changes
    targets = sorted({name.split(".")[-2] for name in changes})
    peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return changes


EVERY_PROJECTION = r"\b(\w+_proj|qkv|w[qkvo]|attn_out|ff_out|fc[12])\.weight"


@pytest.fixture
def tuned(tiny_model, tmp_path):
    def tuned(name):
        write_adapter(tiny_model(name), tmp_path / "tuned", EVERY_PROJECTION)
        return {"id": tiny_model(name), "adapter": "tuned"}

    return tuned


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "smolvlm2"])
def test_an_adapter_gives_the_logits_of_its_merged_weights(name, tiny_model, tmp_path, listing, logits):
    base = tiny_model(name)
    changes, merged = (
        write_adapter(base, tmp_path / "tuned", EVERY_PROJECTION),
        shutil.copytree(base, tmp_path / "merged"),
    )
    weights = load_file(f"{base}/model.safetensors")
    save_file({key: each + changes.get(key, 0) for key, each in weights.items()}, merged / "model.safetensors")
    engine, seen = Engine(listing({"id": base, "adapter": "tuned"})), {}
    for model in (base, "tuned", merged):
        seen[model] = token_ids(ask(engine, model, user("What is it?", CAT), budget=200)), logits()
    assert seen["tuned"][0] == seen[merged][0] != seen[base][0]
    torch.testing.assert_close(seen["tuned"][1], seen[merged][1], atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3"])
def test_an_adapter_that_peft_saved_answers_as_it_does_in_peft(name, tiny_model, tmp_path, listing):
    base, turn = tiny_model(name), user("What is it?", CAT)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(
        reference.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32), config
    )
    trained.save_pretrained(tmp_path / "tuned")
    inputs = reference.inputs_of(base, [turn])
    expected = trained.eval().generate(**inputs, max_new_tokens=8, do_sample=False, use_cache=True)
    answer = ask(Engine(listing({"id": base, "adapter": "tuned"})), "tuned", turn, budget="released")
    assert token_ids(answer) == expected[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_base_and_adapted_are_compared_in_both_precisions(name, tuned, listing):
    entry = tuned(name)
    columns = [Column(model, four_bit) for four_bit in (False, True) for model in (entry["id"], "tuned")]
    options = Options(budget=200, max_new_tokens=8)
    *_, lines = stream_answers(Engine(listing(entry)), Conversation(columns, options), user("What is it?", CAT))
    assert [line.get("precision") for line in lines] == ["float32", "float32", "4bit-int4", "4bit-nf4"], lines
    assert lines[0]["token_ids"] != lines[1]["token_ids"]
    assert lines[2]["token_ids"] != lines[3]["token_ids"]
    assert lines[1]["revision"].startswith(lines[0]["revision"] + "+local-")
    assert "peft" in lines[1]["versions"]


def test_a_model_and_its_adapter_come_from_the_hub_at_their_revisions(tuned, listing, fake_hub, tmp_path):
    fake_hub.folders = {"someone/base": tuned("qwen3_vl")["id"], "someone/lora": tmp_path / "tuned"}
    entry = {"id": "someone/base", "revision": "v1", "adapter": "someone/lora", "adapter_revision": "v2"}
    answer = ask(Engine(listing(entry)), "someone/lora", user("Hi"))
    assert answer.started.revision == f"{COMMIT}+{COMMIT}"
    assert answer.started.source == "someone/base + someone/lora"
    assert fake_hub.revisions - {("someone/base", COMMIT), ("someone/lora", COMMIT)} == {
        ("someone/base", "v1"),
        ("someone/lora", "v2"),
    }
    fake_hub.folders = {}
    assert resolve("someone/lora").is_downloaded


def test_an_adapter_for_another_model_is_refused_and_the_base_still_answers(tuned, tiny_model, listing):
    engine = Engine(listing(tuned("qwen3_vl") | {"id": tiny_model("idefics3")}))
    with pytest.raises(
        UserError, match=r"does not fit .* \(this model has no layer .*the model that it was trained on"
    ):
        ask(engine, "tuned", user("Hi"))
    assert ask(engine, tiny_model("idefics3"), user("Hi")).finish == "length"


def test_an_adapter_of_other_sizes_or_without_weights_is_refused(tuned, listing, tmp_path):
    engine = Engine(listing(tuned("isaac")))
    tiny.edit_json(tmp_path / "tuned" / "adapter_config.json", r=RANK + 1)
    with pytest.raises(UserError, match="its sizes differ"):
        ask(engine, "tuned", user("Hi"))
    (tmp_path / "tuned" / "adapter_model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no adapter_model\.safetensors"):
        ask(engine, "tuned", user("Hi"))
