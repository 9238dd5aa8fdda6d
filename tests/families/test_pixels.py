"""Crops rebuilt from the processors' tensors, with nothing downloaded."""

import numpy as np
import pytest
import torch

from tests.support import frame_number, noise, user
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_pixels, load_prompter
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY

MODELS = (*ONE_OF_EACH_FAMILY, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "HuggingFaceM4/Idefics3-8B-Llama3")


@pytest.fixture(autouse=True)
def nothing_downloaded(fake_hub):
    pass


def cut(model, path, budget="released"):
    checkpoint = resolve(model)
    return load_pixels(checkpoint), checkpoint.plan(user("", path).media, Options(budget), "cpu")[0]


@pytest.mark.parametrize("model", MODELS)
def test_each_crop_shows_its_box_and_loses_nothing_of_its_tensor(model, tmp_path):
    image = noise((9, 7)).resize((900, 700))  # smooth, so that any resampler gives much the same
    image.save(tmp_path / "a.png")
    pixels, visual = cut(model, tmp_path / "a.png")
    pictures = pixels.render_pictures(visual, 0)
    assert [picture.size for picture in pictures] == [crop.pixels for crop in visual.layout.crops]
    for picture, crop, run in zip(pictures, visual.layout.crops, pixels.preprocess(visual), strict=True):
        expected = image.resize(crop.pixels, box=crop.box)
        assert np.abs(np.asarray(picture, float) - np.asarray(expected, float)).mean() < 1.5
        again = torch.tensor(np.array(picture)).flatten().unique() / 127.5 - 1
        assert torch.allclose(again, run["pixels"].flatten().unique(), atol=1e-5)


def test_a_picture_that_needs_no_resizing_comes_back_to_the_bit(tmp_path):
    noise((640, 480)).save(tmp_path / "a.png")
    for model in (ONE_OF_EACH_FAMILY[0], ONE_OF_EACH_FAMILY[3]):
        pixels, visual = cut(model, tmp_path / "a.png")
        assert pixels.render_pictures(visual, 0)[0].tobytes() == noise((640, 480)).tobytes()


@pytest.mark.parametrize("model", MODELS)
def test_frames_are_those_of_the_layout(model, clip_path):
    pixels, visual = cut(model, clip_path)
    numbers = [
        frame_number(frame)
        for group in range(visual.layout.group_count)
        for frame in pixels.render_pictures(visual, group)
    ]
    assert numbers[: len(visual.layout.frames)] == list(visual.layout.frames)


@pytest.mark.parametrize("model", ["Qwen/Qwen3-VL-2B-Instruct", "PerceptronAI/Isaac-0.2-1B"], ids=["video", "stills"])
def test_a_clip_preprocessed_ahead_gives_only_the_group_asked_for(model, clip_path):
    pixels, visual = cut(model, clip_path)
    preprocessed = pixels.preprocess_ahead(visual)
    assert visual.layout.group_count > 1
    for group in range(visual.layout.group_count):
        assert pixels.render_pictures(preprocessed, group) == pixels.render_pictures(visual, group)


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "isaac"])
def test_the_spelled_prompt_is_short_and_counts_every_visual_token(tiny_model, name, tmp_path):
    noise((900, 700)).save(tmp_path / "a.png")
    checkpoint, question = resolve(tiny_model(name)), user("Why?", tmp_path / "a.png")
    assert checkpoint.has_tokenizer
    visuals, prompter = checkpoint.plan(question.media, Options("released"), "cpu"), load_prompter(checkpoint)
    ids = prompter.build([question], visuals).ids
    short = spelled = prompter.format_for_display(ids)
    while "⟨" in spelled:
        before, _, rest = spelled.rpartition("⟨")
        run, _, after = rest.partition("⟩")
        text, _, count = run.rpartition(" × ")
        spelled = before + text * int(count.replace(",", "")) + after
    assert spelled == prompter.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
    assert len(short) < len(spelled) / 10
