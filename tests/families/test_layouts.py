"""Layouts against the real processors, over random sizes and budgets."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests import reference
from tests.support import DATA, clip_of, picture_of
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, RELEASES, find_release
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn

sides = st.integers(1, 130) | st.integers(130, 2600)
sizes = st.tuples(sides, sides)
budgets = st.none() | st.integers(1, 400) | st.integers(400, 3000)
rates = st.sampled_from([1, 7.5, 24, 25, 30000 / 1001, 60])


def image_options(name, layout):
    if name == "qwen3_vl":
        return {"size": {"shortest_edge": min(65536, layout.setting), "longest_edge": layout.setting}}
    return {"max_crops": layout.setting} if name == "molmo2" else {"size": {"longest_edge": layout.setting}}


@pytest.fixture(scope="module")
def parts(tiny_model):
    found = {}
    for name in ("qwen3_vl", "molmo2", "idefics3", "smolvlm2"):
        checkpoint = resolve(tiny_model(name))
        found[name] = checkpoint.geometry, checkpoint.family.prompter(checkpoint.folder)
    return found


def processed(prompter, kind, **inputs):
    chat = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "Q"}]}]
    text = prompter.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return prompter.processor(text=[text], add_special_tokens=False, **inputs)


def our_ids(prompter, visual):
    return prompter.build([Turn.from_user("Q", (visual.media,))], [visual]).ids


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "smolvlm2"])
@settings(max_examples=40)
@given(size=sizes, budget=budgets)
def test_image_layout_equals_the_processors(parts, name, size, budget):
    geometry, prompter = parts[name]
    (visual,) = plan(geometry, [picture_of(size)], budget)
    layout = visual.layout
    options = image_options(name, layout) if budget else {}
    inputs = processed(prompter, "image", images=[[Image.new("RGB", layout.canvas)]], images_kwargs=options)
    assert our_ids(prompter, visual) == list(inputs["input_ids"][0])
    if name == "qwen3_vl":
        assert (inputs["image_grid_thw"][0][1:] * 16).tolist()[::-1] == list(layout.resized)
    else:
        assert len(inputs["pixel_values"] if name == "molmo2" else inputs["pixel_values"][0]) == len(layout.crops)


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "smolvlm2"])
@settings(max_examples=150)
@given(fps=rates, count=st.integers(2, 300) | st.integers(300, 40_000), budget=budgets)
def test_frames_equal_the_samplers(parts, name, fps, count, budget):
    geometry, prompter = parts[name]
    layout = plan(geometry, [clip_of((640, 360), fps, count)], budget)[0].layout
    options = {"num_frames": len(layout.frames) if name == "qwen3_vl" else layout.setting} if budget else {}
    metadata = VideoMetadata(count, fps, duration=count / fps)
    assert list(layout.frames) == list(prompter.processor.video_processor.sample_frames(metadata, **options))


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "smolvlm2"])
@settings(max_examples=15)
@given(
    size=st.tuples(st.integers(8, 700), st.integers(8, 700)),
    count=st.integers(2, 80),
    budget=budgets,
    asked_frames=st.none() | st.integers(2, 20),
)
def test_video_prompt_equals_the_processors(parts, name, size, count, budget, asked_frames):
    geometry, prompter = parts[name]
    (visual,) = plan(geometry, [clip_of(size, 24, count)], budget, frames=asked_frames)
    layout = visual.layout
    metadata = VideoMetadata(count, 24, duration=count / 24, frames_indices=list(layout.frames))
    options = {"do_sample_frames": False, "video_metadata": [metadata]}
    if name == "qwen3_vl":
        options["size"] = {"shortest_edge": min(4096, layout.setting), "longest_edge": layout.setting}
    frames = np.zeros((len(layout.frames), size[1], size[0], 3), np.uint8)
    inputs = processed(prompter, "video", videos=[[frames]], **options)
    assert our_ids(prompter, visual) == list(inputs["input_ids"][0])


def test_whole_expansions_have_the_recorded_length(parts):
    columns = {"qwen3_vl": "qwen3_vl", "molmo2": "molmo2"}
    for row in json.loads((DATA / "geometry.json").read_text())["images"]:
        for name, column in columns.items():
            geometry, prompter = parts[name]
            text = prompter.expand_placeholder(geometry.lay_out_image((row["width"], row["height"]), None))
            assert "error" in row[column] or len(prompter.safe_tokenizer.encode(text)) == row[column]["total_tokens"]


def coordinates(size):
    """Red says where a pixel is across, and green where it is down."""
    across, down = np.meshgrid(*((np.arange(length) + 0.5) / length * 255 for length in size))
    return Image.fromarray(np.dstack([across, down, across * 0]).round().astype(np.uint8))


def centre(box, size):
    return [(box[axis] + box[axis + 2]) / size[axis] - 1 for axis in (0, 1)]  # from -1 to 1, as pixels are normalized


@pytest.mark.parametrize("name", ["molmo2", "idefics3"])
@pytest.mark.parametrize("size", [(1000, 700), (500, 1900)])
def test_crops_hold_the_pixels_that_the_layout_says(tiny_model, name, size):
    layout = resolve(tiny_model(name)).geometry.lay_out_image(size, None)
    inputs = reference.processor_of(tiny_model(name)).image_processor([[coordinates(size)]], return_tensors="pt")
    pixels = inputs["pixel_values"]
    means = pixels.reshape(len(pixels), -1, 3).mean(1) if name == "molmo2" else pixels[0].mean((2, 3))
    torch.testing.assert_close(
        means[:, :2], torch.tensor([centre(crop.box, size) for crop in layout.crops]), atol=0.01, rtol=0
    )
    if name == "molmo2":  # and each token pools the patches of its cell
        patches, pooling = pixels.reshape(-1, 14 * 14, 3).mean(1), inputs["image_token_pooling"]
        actual = torch.stack([patches[row[row >= 0], :2].mean(0) for row in pooling])
        cells = [
            (grid.xs[x], grid.ys[y], grid.xs[x + 1], grid.ys[y + 1])
            for grid in layout.grids
            for y in range(grid.rows)
            for x in range(grid.columns)
        ]
        torch.testing.assert_close(actual, torch.tensor([centre(cell, size) for cell in cells]), atol=0.006, rtol=0)


@pytest.mark.parametrize("edge", [1000, 4368])
@pytest.mark.parametrize("size", [(1000, 335), (335, 1000), (700, 700)])
def test_idefics3_with_an_unusual_longest_edge(parts, edge, size):
    geometry, prompter = parts["idefics3"]
    inputs = prompter.processor.image_processor(
        [[Image.new("RGB", size)]], size={"longest_edge": edge}, return_row_col_info=True
    )
    assert replace(geometry, longest_edge=edge).lay_out_image(size, None).tiling == (
        inputs["rows"][0][0],
        inputs["cols"][0][0],
    )


@pytest.mark.parametrize("model", [*ONE_OF_EACH_FAMILY, "HuggingFaceTB/SmolVLM2-2.2B-Instruct"])
@settings(max_examples=60)
@given(size=sizes, count=st.integers(0, 3000), budget=st.integers(1, 5000))
def test_budget_is_kept_or_else_noted(model, size, count, budget):
    geometry, media = find_release(model).geometry, clip_of(size, 30, count) if count else picture_of(size)
    (visual,) = plan(geometry, [media], budget)
    tokens, notes = visual.layout.visual_tokens, " ".join(map(str, visual.notes))
    assert ("Below the released" in notes) == (tokens < visual.released_tokens)
    assert ("Over the budget" in notes) == (tokens > budget)
    if tokens > budget:
        assert tokens == plan(geometry, [media], 1)[0].layout.visual_tokens
    if not count:  # the largest: no other budget finds a layout that is larger and still within this one
        for larger in (budget + 1, budget + 50, 2 * budget):
            assert not tokens < geometry.lay_out_image(size, larger).visual_tokens <= budget


def test_auto_keeps_a_12_megapixel_photo_far_below_qwens_released_cost():
    for release in (each for each in RELEASES if each.family.name == "Qwen3-VL"):
        assert release.geometry.lay_out_image((3024, 4032), None).visual_tokens == 11_844
        assert 1024 < release.geometry.lay_out_image((3024, 4032), release.auto.cuda).visual_tokens <= 2048
