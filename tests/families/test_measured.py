"""Layouts that are measured from a model's own processor."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image

import vlmdemo
from tests import processors, tiny
from tests.support import CAT, COFFEE, ask, picture_of, user
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_pixels
from vlmdemo.engine.engine import Engine
from vlmdemo.families.files import SettingsFiles
from vlmdemo.families.other import measuring
from vlmdemo.families.other.measured import MeasuredGeometry
from vlmdemo.families.other.probe import DoesNotFit, trace_crops
from vlmdemo.families.plan import plan
from vlmdemo.media import open_media

SIZES = [(1400, 900), (333, 1001), (97, 61), (2400, 130)]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("processors")
    return cache(lambda name: processors.write_settings_files(name, root / name))


def draw_blobs(size):
    columns, rows = (max(2, 9 * side // max(size)) for side in size)
    colours = np.random.default_rng(0).integers(0, 256, (rows, columns, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def measure_error(received, original, crop):
    """Return how far a crop's pixels are from the part of the original that its box names, in levels."""
    left, top, right, bottom = crop.box
    inside = (max(left, 0), max(top, 0), min(right, original.width), min(bottom, original.height))
    x_scale, y_scale = received.width / (right - left), received.height / (bottom - top)
    xs = [round((x - left) * x_scale) for x in inside[::2]]
    ys = [round((y - top) * y_scale) for y in inside[1::2]]
    shown = received.crop((xs[0], ys[0], xs[1], ys[1]))
    expected = original.resize(shown.size, Image.Resampling.BICUBIC, box=inside)
    return np.median(abs(np.asarray(shown, float) - np.asarray(expected, float)))


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", processors.UNLIKE)
def test_each_crop_holds_the_pixels_that_its_box_names(model, name, size):
    geometry = resolve(model(name)).geometry
    layout = geometry.lay_out_image(size, None)
    assert layout.basis == "measured"
    original = draw_blobs(size)
    for crop, received in zip(layout.crops, geometry.render_crops(original, layout), strict=True):
        assert received.size == crop.pixels
        assert measure_error(received, original, crop) <= 3


@pytest.mark.parametrize(
    ("name", "resized", "crop_count", "tokens", "grid"),
    [
        ("gemma-3", (896, 896), 1, 256, (16, 16)),
        ("llava-1.5", (522, 336), 1, 576, (24, 24)),
        ("squashed", (448, 448), 1, 64, (8, 8)),
        ("padded-square", (280, 180), 1, 400, (20, 20)),
        ("tiles-by-aspect", (672, 448), 7, 7 * 64, (8, 8)),
        ("merged-patches", (896, 588), 1, 32 * 21, (21, 32)),
        ("row-breaks", (640, 416), 1, 40 * 26, (26, 40)),
        # Its padding is dropped after the tower, and each row of tokens ends with one more. So no grid adds up.
        ("any-resolution", (336, 216), 5, 144 + 16 * 25, None),
        ("resampler", (512, 329), 1, 16, None),
        ("empty-tiles", (435, 280), 2, 0, None),  # It has cross-attention, and one placeholder for any picture.
    ],
)
def test_a_landscape_has_the_layout_that_follows_from_the_settings(model, name, resized, crop_count, tokens, grid):
    layout = resolve(model(name)).geometry.lay_out_image((1400, 900), None)
    assert layout.resized == resized
    assert len(layout.crops) == crop_count
    assert layout.visual_tokens == tokens
    assert [(grid.rows, grid.columns) for grid in layout.grids] == ([grid] * crop_count if grid else [])


@pytest.mark.parametrize(
    ("model_type", "preprocessor", "processor", "crop_count", "tokens"),
    [
        (
            "gemma3",
            {"image_processor_type": "Gemma3ImageProcessor", "size": processors.square(896), "resample": 2}
            | dict.fromkeys(["do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops"]),
            {"processor_class": "Gemma3Processor", "image_seq_length": 256},
            1,
            256,
        ),
        (
            "qwen2_5_vl",
            {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056},
            None,
            1,
            50 * 32,
        ),
        (
            "internvl",
            {"image_processor_type": "GotOcr2ImageProcessorFast", "size": processors.square(448), "max_patches": 12}
            | {"crop_to_patches": False},  # The whole processor switches it on.
            {"processor_class": "InternVLProcessor", "image_seq_length": 256},
            7,
            7 * 256,
        ),
    ],
)
def test_files_as_older_transformers_saved_them(tmp_path, model_type, preprocessor, processor, crop_count, tokens):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    if processor:
        (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    layout = resolve(str(tmp_path)).geometry.lay_out_image((1400, 900), None)
    assert len(layout.grids) == crop_count
    assert layout.visual_tokens == tokens


def test_a_hub_model_is_measured_from_its_settings_files_alone(tiny_model, fake_hub):
    fake_hub.folders["owner/llava"] = tiny_model("llava")
    (line,) = vlmdemo.inspect(CAT, model="owner/llava")
    assert line["basis"] == "measured"
    assert line["visual_tokens"] == 16
    assert not {"tokenizer.json", "model.safetensors"} & set(fake_hub.fetched)


def test_a_resampler_has_no_grid_even_where_one_would_add_up(model):
    layout = resolve(model("resampler")).geometry.lay_out_image((256, 256), None)
    assert layout.visual_tokens == 16
    assert not layout.grids


@pytest.mark.parametrize("size", [*SIZES, pytest.param((4032, 3024), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "smolvlm2"])
def test_the_probe_agrees_with_each_familys_arithmetic(tiny_model, name, size):
    checkpoint = resolve(tiny_model(name))
    exact = checkpoint.geometry.lay_out_image(size, None)
    measured = MeasuredGeometry.from_files(SettingsFiles(checkpoint.folder)).lay_out_image(size, None)
    assert measured.resized == exact.resized
    assert measured.visual_tokens == exact.visual_tokens
    assert measured.tiling == exact.tiling
    assert [crop.pixels for crop in measured.crops] == [crop.pixels for crop in exact.crops]
    for measured_crop, exact_crop in zip(measured.crops, exact.crops, strict=True):
        assert measured_crop.box == pytest.approx(exact_crop.box, abs=0.01)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_the_probe_agrees_with_isaacs_arithmetic(tiny_model, size):
    """transformers has no processor for Isaac, so the probe is given our own preprocessing."""
    checkpoint = resolve(tiny_model("isaac"))
    exact = checkpoint.geometry.lay_out_image(size, None)
    pixels = load_pixels(checkpoint)

    def process(image):
        (tower_input,) = pixels.preprocess_image(image, exact)
        return {"patches": tower_input["pixels"].flatten(0, 1).numpy()}

    (crop,) = trace_crops(process, size)
    assert crop.resized == exact.resized
    assert crop.box == pytest.approx(exact.crops[0].box)


def resize_to_tensor(image):
    return {"pixels": np.asarray(image.resize((224, 224)), np.float32).transpose(2, 0, 1)[None]}


def swap_quarters(image):
    return Image.fromarray(np.roll(np.asarray(image), image.width // 4, axis=1))


@pytest.mark.parametrize(
    "distort",
    [
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.convert("L").convert("RGB"),
        lambda image: Image.merge("RGB", image.split()[::-1]),
        lambda image: image.point(lambda level: level**2 // 255),
        lambda image: image.rotate(3),
        swap_quarters,
    ],
)
def test_anything_but_resizing_cropping_and_padding_does_not_fit(distort):
    assert trace_crops(resize_to_tensor, (700, 450))[0].box == (0, 0, 700, 450)
    with pytest.raises(DoesNotFit):
        trace_crops(lambda image: resize_to_tensor(distort(image)), (700, 450))


@pytest.mark.parametrize("name", processors.UNFIT)
def test_a_processor_that_the_probe_does_not_fit_is_unknown(model, name):
    (line,) = vlmdemo.inspect(CAT, model=model(name))
    assert line["basis"] == "unknown"
    assert "unknown" in line["notes"][0]


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (20_000, 20)], ids=str)
@pytest.mark.parametrize("name", ["centre-crop", "merged-patches", "tiles-by-aspect"])
def test_an_extreme_size_is_no_error(model, name, size):
    assert resolve(model(name)).geometry.lay_out_image(size, 64).basis in ("measured", "unknown")


def test_a_centre_crop_is_reported_and_warned_of(model):
    (line,) = vlmdemo.inspect(CAT, model=model("llava-1.5"))  # It is 451 × 300.
    assert line["seen"] == [75, 0, 375, 300]
    assert line["visual_tokens"] == 576
    assert any("33% of the picture never reaches the model" in warning for warning in line["warnings"])

    (region,) = vlmdemo.inspect(CAT, model=model("llava-1.5"), region=(100, 50, 200, 250))
    assert region["seen"] == [100, 100, 200, 200]
    (whole,) = vlmdemo.inspect(CAT, model=model("gemma-3"))
    assert whole["seen"] == [0, 0, 451, 300]
    assert not any("never reaches" in warning for warning in whole["warnings"])


@pytest.mark.parametrize("name", ["merged-patches", "row-breaks", "tiles-by-aspect", "token-limit", "any-resolution"])
def test_a_budget_is_met_and_mostly_used(model, name):
    geometry = resolve(model(name)).geometry
    released = geometry.lay_out_image((1400, 900), None)
    budget = released.visual_tokens * 3 // 4
    layout = geometry.lay_out_image((1400, 900), budget)
    assert layout.basis == "measured"
    assert budget / 2 < layout.visual_tokens <= budget
    assert layout.seen == (0, 0, 1400, 900)


def test_where_a_budget_changes_nothing_the_picture_is_not_shrunk_and_a_note_says_so(model):
    (visual,) = plan(resolve(model("gemma-3")).geometry, [picture_of((1400, 900))], budget=64)
    assert visual.layout.sent_size == (1400, 900)
    assert "a budget cannot change this model's layout" in str(visual.notes[0])


def test_all_pictures_of_a_conversation_share_the_processors_limit(model):
    geometry = resolve(model("tiles-by-aspect")).geometry
    visuals = plan(geometry, [picture_of((1400, 900)), picture_of((300, 300))], budget=200)
    options = [geometry.build_processor_options([visual.layout]) for visual in visuals]
    assert options[0] == options[1] != {}
    assert all(visual.tokens <= 200 for visual in visuals)


def test_a_size_is_measured_once_and_edited_settings_again(model, tmp_path, monkeypatch):
    folder = shutil.copytree(model("squashed"), tmp_path / "copy")
    resolve(str(folder)).geometry.lay_out_image((640, 481), None)
    with monkeypatch.context() as patch:
        patch.delattr(measuring, "_run_safely")
        assert resolve(str(folder)).geometry.lay_out_image((640, 481), None).resized == (448, 448)
    tiny.edit_json(folder / "preprocessor_config.json", size=processors.square(224))
    assert resolve(str(folder)).geometry.lay_out_image((640, 481), None).resized == (224, 224)


@pytest.mark.parametrize("budget", ["released", 12])
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "llava", "internvl"])
def test_the_model_gets_as_many_visual_tokens_as_its_layouts_have(engine, tiny_model, clip_path, name, budget):
    turn = user("What?", CAT, COFFEE, clip_path)
    started = ask(engine, tiny_model(name), turn, budget=budget, max_new_tokens=1).started
    assert {visual.layout.basis for visual in started.visuals} == {"measured"}
    assert sum(visual.tokens for visual in started.visuals) == started.visual_tokens


def test_a_served_model_has_the_layout_of_the_model_that_it_is_like(model, fake_server, listing):
    engine = Engine(listing(fake_server.entry("my-tuned-model") | {"like": model("gemma-3")}))
    started = ask(engine, "far", user("What?", CAT)).started
    assert started.visual_tokens == 256
    assert started.visuals[0].layout.basis == "measured"
    assert resolve("far").server.served_as == "served"


def test_a_served_model_may_be_like_one_of_a_family(tiny_model, fake_server, listing):
    listing(fake_server.entry("my-tuned-model") | {"like": tiny_model("qwen3_vl")})
    assert resolve("far").family.name == "Qwen3-VL"


def test_a_like_that_cannot_be_read_is_named(fake_server, listing):
    listing(fake_server.entry("my-tuned-model") | {"like": "no such folder"})
    with pytest.raises(UserError, match="far is said to be like no such folder"):
        resolve("far")


def test_a_server_is_never_counted_on_to_take_a_limit(model, fake_server, listing):
    listing(fake_server.entry(model("tiles-by-aspect")))
    (visual,) = plan(resolve("far").geometry, open_media(CAT), budget=100)
    assert visual.layout.setting == 0
    assert visual.tokens > 100
