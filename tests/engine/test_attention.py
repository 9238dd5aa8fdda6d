"""Where a model looked, and how sure it was."""

from itertools import product

import pytest
import torch
from PIL import Image

from tests import tiny
from tests.support import CAT, COFFEE, EXAMPLES, SMOLVLM, ask, request, token_ids, user
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.families.heat import spread_global_view


def attention(engine, asked, said):
    *_, last = engine.compute_attention(asked, said)
    return last.weights


@pytest.mark.parametrize("name", tiny.ALL)
def test_it_takes_one_row_and_is_the_same_with_no_cache(engine, tiny_model, name):
    question = user("What?", CAT, COFFEE)
    said = token_ids(ask(engine, tiny_model(name), question, budget=64))[:3]
    network = engine.pool.models[-1].network
    sizes, layers = [], network.language_model.layers
    hooks = [layer.self_attn.register_forward_hook(lambda _, __, output: sizes.append(output[1])) for layer in layers]
    try:
        weights = attention(engine, request(tiny_model(name), question, budget=64), said)
    finally:
        for hook in hooks:
            hook.remove()
    visuals = resolve(tiny_model(name)).plan(question.media, Options(64), "cpu")
    assert [len(each) for each in weights] == [visual.layout.visual_tokens for visual in visuals]
    assert [each.shape[2] for each in sizes if each is not None] == [1] * len(layers)  # linear memory
    assert 0 < sum(map(sum, weights)) < 1
    engine.pool.trim_caches(0)
    afresh = attention(engine, request(tiny_model(name), question, budget=64), said)
    assert torch.allclose(torch.tensor(sum(weights, ())), torch.tensor(sum(afresh, ())), atol=1e-5)


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3"])
def test_it_equals_what_transformers_reports(engine, tiny_model, name):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = tiny_model(name)
    content = [{"type": "image", "image": Image.open(CAT).convert("RGB")}, {"type": "text", "text": "What?"}]
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    with torch.inference_mode():
        rows = torch.stack([layer[0, :, -1] for layer in model(**inputs, output_attentions=True).attentions])
    (weights,) = attention(engine, request(folder, user("What?", CAT), budget="released"), [])
    slots = torch.isin(inputs["input_ids"][0], torch.tensor([*engine.pool.models[-1].network.prompter.slot_ids]))
    assert torch.allclose(torch.tensor(weights), rows.mean((0, 1))[slots], atol=1e-5)


@pytest.mark.parametrize("four_bit", [False, True])
def test_answers_are_the_same_after_it(engine, tiny_model, four_bit):
    asked = tiny_model("qwen3_vl"), user("What?", CAT)
    before = token_ids(ask(engine, *asked, four_bit=four_bit))
    assert attention(engine, request(*asked, four_bit=four_bit), before[:4])
    assert token_ids(ask(engine, *asked, four_bit=four_bit)) == before


def test_probabilities_are_the_models_own(engine, tiny_model, logits):
    tokens = ask(engine, tiny_model("isaac"), user("What?", CAT), temperature=1.5, seed=1).tokens
    for token, chances in zip(tokens, logits().softmax(-1), strict=True):
        assert token.probability == pytest.approx(float(chances[token.id]))
        chances[token.id] = 0
        assert [chance for _, chance in token.runners_up] == pytest.approx(chances.topk(4).values.tolist())


@pytest.mark.weights
@pytest.mark.parametrize("budget", [64, 320])
@pytest.mark.parametrize("turn", range(4))
def test_real_attention_falls_on_the_thing_named(engine, tmp_path, budget, turn):
    names = ["chelsea.png", "coffee.png", "rocket.jpg", "coins.png"]
    names = names[turn:] + names[:turn]
    collage = Image.new("RGB", (1024, 1024))
    for name, (top, left) in zip(names, product((0, 512), repeat=2), strict=True):
        collage.paste(Image.open(EXAMPLES / name).convert("RGB").resize((512, 512)), (left, top))
    collage.save(tmp_path / "collage.png")
    question = user("Describe this image.", tmp_path / "collage.png")
    # The answer is begun for the model, since left to itself it does not always name both.
    for name, begun in (("chelsea.png", " The animal is a"), ("coffee.png", " The drink is a cup of")):
        said = load_prompter(resolve(SMOLVLM)).safe_tokenizer.encode(begun)
        (weights,) = attention(engine, request(SMOLVLM, question, budget=budget), said)
        layout = resolve(SMOLVLM).plan(question.media, Options(budget), "cpu")[0].layout
        quarters = [0.0] * 4
        for grid, values in zip(layout.grids, spread_global_view(layout, weights), strict=False):
            for value, (y, x) in zip(values, product(grid.ys[:-1], grid.xs[:-1]), strict=True):
                quarters[2 * (y >= 512) + (x >= 512)] += value
        assert names[quarters.index(max(quarters))] == name, quarters
