"""Layouts of the catalog's releases against the recorded tables."""

import json
from dataclasses import replace

import pytest

from tests.support import DATA, clip_of, picture_of
from vlmdemo.families.catalog import find_release
from vlmdemo.families.isaac import IsaacGeometry
from vlmdemo.families.plan import plan

TABLE = json.loads((DATA / "geometry.json").read_text())
ISAAC = json.loads((DATA / "isaac_geometry.json").read_text())["sets"]
GEOMETRIES = {
    "qwen3_vl": find_release("Qwen/Qwen3-VL-2B-Instruct").geometry,
    "molmo2": find_release("allenai/Molmo2-4B").geometry,
    "idefics3": find_release("HuggingFaceM4/Idefics3-8B-Llama3").geometry,
    "smolvlm_256m_500m": find_release("HuggingFaceTB/SmolVLM-256M-Instruct").geometry,
}


def released(geometry, media):
    return plan(geometry, [media], None)[0].layout


@pytest.mark.parametrize("name", GEOMETRIES)
def test_images(name):
    for row in TABLE["images"]:
        size, expected = (row["width"], row["height"]), row[name]
        layout = released(GEOMETRIES[name], picture_of(size))
        if "error" in expected:
            assert max(layout.canvas) == max(size) <= 200 * min(layout.canvas)
            assert "padded" in layout.notes[0].text
            continue
        actual = {
            "resized_wh": list(layout.resized),
            "visual_tokens": layout.visual_tokens,
            "tile_rows_cols": list(layout.tiling),
            "crops_incl_global": len(layout.crops),
            "token_grid_rows_cols": [layout.grids[-1].rows, layout.grids[-1].columns],
        }
        shared = actual.keys() & expected.keys()
        assert len(shared) >= 3
        assert {key: actual[key] for key in shared} == {key: expected[key] for key in shared}, size
        assert layout.notes == ()


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2"])
@pytest.mark.parametrize("row", TABLE["videos"], ids=lambda row: f"{row['duration_s']}s")
def test_videos(name, row):
    clip, expected = clip_of((row["width"], row["height"]), row["fps"], row["total_frames"]), row[name]
    layout = released(GEOMETRIES[name], clip)
    if "error" in expected:
        assert layout.stills is True
        assert layout.frames == (0,)
        assert "1 timed still" in layout.notes[0].text
        return
    assert list(layout.frames) == expected["frame_indices"]
    assert [f"{time:.1f}" for time in layout.group_times] == expected["timestamps"]
    assert list(layout.resized) == expected["resized_wh"]
    assert layout.visual_tokens == expected["visual_tokens"]
    if name == "qwen3_vl":
        capped = released(replace(GEOMETRIES[name], frame_token_cap=768), clip)
        assert capped.visual_tokens == expected["visual_tokens_with_cap_pixels_per_frame"]


@pytest.mark.parametrize("name", ISAAC)
def test_isaac(name):
    settings = ISAAC[name]["params"]
    geometry = IsaacGeometry(min_patches=settings["min_num_patches"], max_patches=settings["max_num_patches"])
    assert (geometry == find_release("PerceptronAI/Isaac-0.2-1B").geometry) == (name == "released")
    for row in ISAAC[name]["cases"]:
        layout = released(geometry, picture_of((row["width"], row["height"])))
        assert layout.resized == (row["resized_width"], row["resized_height"])
        assert layout.visual_tokens == row["tokens"]
