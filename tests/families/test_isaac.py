"""Our Isaac against values computed by Perceptron's own code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.support import DATA, ask, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.isaac.model import Isaac
from vlmdemo.families.isaac.weights import load_isaac
from vlmdemo.families.plan import plan

FOLDER = DATA / "isaac_tiny"
CASES = json.loads((FOLDER / "expected.json").read_text())["cases"]
EXPECTED = load_file(FOLDER / "expected.safetensors")
LAYOUTS = pytest.mark.parametrize("folder", [FOLDER, FOLDER / "v0_1"], ids=["0.2", "0.1"])


def turns_of(case):
    images = iter(CASES[case]["images"])
    contents = [message["content"] for message in CASES[case]["messages"]]
    return [user("", FOLDER / next(images)) if text == "<image>" else user(text) for text in contents]


def close(actual, name):
    torch.testing.assert_close(actual, EXPECTED[name], atol=2e-4, rtol=0)


def edited(source, folder, edit):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("v0_1", "expected.*"))
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@LAYOUTS
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(engine, logits, folder, case):
    turns = turns_of(case)
    answer = ask(engine, folder, *turns, budget="released", max_new_tokens=16)
    assert token_ids(answer) == CASES[case]["greedy_tokens"]
    steps = logits()
    close(steps, f"{case}.step_logits")
    close(steps[0], f"{case}.last_logits")

    network = engine.pool.models[-1].network
    visuals = plan(network.geometry, [item for turn in turns for item in turn.media], None)
    prompt = network.prompter.build(turns, visuals)
    assert prompt.ids == CASES[case]["input_ids"]
    assert torch.equal(network.compute_positions(prompt), EXPECTED[f"{case}.position_ids"])
    if visuals:
        runs = [run for visual in visuals for run in network.pixels.preprocess(visual)]
        close(torch.cat([network.run_tower([run])[0] for run in runs]), f"{case}.vision_embeddings")


@pytest.mark.parametrize("image", ["image_a", "image_b"])
def test_each_stage_of_the_tower(engine, image):
    turn = user("", FOLDER / f"{image}.png")
    ask(engine, FOLDER, turn, max_new_tokens=1)
    network = engine.pool.models[-1].network
    (run,) = network.pixels.preprocess_image(
        turn.media[0].load(), network.geometry.lay_out_image(turn.media[0].size, None)
    )
    patches = run["pixels"]
    tower = network.model.model.vision_embedding[0]
    close(patches.flatten(0, 1).mean(-1), f"{image}.patch_means")
    close(patches.flatten(0, 1)[[0, 1, -1]], f"{image}.patches_0_1_last")
    close(tower.embeddings(patches[None])[0], f"{image}.tower_input")
    close(tower(patches[None])[0], f"{image}.after_pixel_shuffle")


@pytest.mark.parametrize(("source", "prefix"), [(FOLDER, "model.text_model."), (FOLDER / "v0_1", "model.")])
def test_refuses_wrong_tensors_by_their_names_in_the_file(engine, tmp_path, source, prefix):
    def damage(tensors):
        del tensors[f"{prefix}layers.1.mlp.up_proj.weight"]
        tensors["model.pooling_head.weight"] = torch.zeros(2)
        tensors[f"{prefix}norm.weight"] = torch.zeros(3)

    with pytest.raises(UserError) as raised:
        ask(engine, edited(source, tmp_path / "bad", damage), user("Hi"))
    assert f"missing tensors: {prefix}layers.1.mlp.up_proj.weight;" in str(raised.value)
    assert "unknown tensors: model.pooling_head.weight;" in str(raised.value)
    assert f"misshapen tensors: {prefix}norm.weight ([3], not [48])" in str(raised.value)


def test_a_null_quantization_config_does_not_switch_off_the_check_of_shapes(tmp_path, monkeypatch):
    folder = edited(FOLDER, tmp_path / "bad", lambda tensors: tensors.update({"lm_head.weight": torch.zeros(3)}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    monkeypatch.setattr(Isaac, "from_pretrained", lambda *arguments, **options: None)
    with pytest.raises(UserError, match="misshapen tensors: lm_head"):
        load_isaac(folder)


@pytest.mark.parametrize("head", ["model.lm_head.weight", "model.text_model.lm_head.weight"])
def test_uses_a_stored_head_wherever_it_is_and_skips_rotary_buffers(engine, tmp_path, head):
    def move(tensors):
        tensors[head] = tensors.pop("lm_head.weight")
        tensors["model.rotary_emb.inv_freq"] = torch.zeros(16)

    folder = edited(FOLDER, tmp_path / "moved", move)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert token_ids(ask(engine, folder, *turns_of("text_only"))) == CASES["text_only"]["greedy_tokens"][:8]


def test_loads_the_names_of_perceptrons_transformers_branch(engine, tmp_path):
    def rename(tensors):
        parts = {"0": "vision_tower", "1": "multimodal_projector.linear_1", "3": "multimodal_projector.linear_2"}
        for name in [name for name in tensors if name.startswith("model.vision_embedding.")]:
            _, _, part, rest = name.split(".", 3)
            tensors[f"model.vision_embedding.{parts[part]}.{rest}"] = tensors.pop(name)

    answer = ask(engine, edited(FOLDER, tmp_path / "renamed", rename), *turns_of("one_image"), budget="released")
    assert token_ids(answer) == CASES["one_image"]["greedy_tokens"][:8]


@LAYOUTS
def test_ties_the_head_when_none_is_stored(engine, tmp_path, folder):
    ask(engine, edited(folder, tmp_path / "tied", lambda tensors: tensors.pop("lm_head.weight")), user("Hi"))
    stored = load_file(FOLDER / "model.safetensors")["model.text_model.embed_tokens.weight"]
    assert torch.equal(engine.pool.models[-1].network.model.lm_head.weight, stored)


def test_loads_shards_and_newer_rotary_settings(engine, tmp_path):
    folder = edited(FOLDER, tmp_path / "sharded", lambda tensors: None)
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    rope = {"rope_type": "default", "rope_theta": 25.0, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
    tiny.edit_json(folder / "config.json", text_config=None, rope_theta=None, rope_scaling=None, rope_parameters=rope)
    answer = ask(engine, folder, *turns_of("one_image"), budget="released")
    assert token_ids(answer) == CASES["one_image"]["greedy_tokens"][:8]


def test_settings_come_from_the_first_file_that_has_them(tmp_path):
    def most_patches():
        return resolve(str(tmp_path)).geometry.max_patches

    (tmp_path / "config.json").write_text('{"model_type": "isaac"}')
    assert most_patches() == 6144
    tiny.edit_json(tmp_path / "config.json", vision_max_num_patches=1000)
    assert most_patches() == 1000
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_num_patches": 2000}}')
    assert most_patches() == 2000
    (tmp_path / "preprocessor_config.json").write_text('{"max_num_patches": 3000}')
    assert most_patches() == 3000
