"""Folders with only the settings files of models of no family, written by transformers' own classes."""

import json
from typing import NamedTuple

import transformers as tf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES


def square(side):
    return {"height": side, "width": side}


class Settings(NamedTuple):
    model_type: str
    image: dict  # The image processor's.
    whole: dict = {}  # noqa: RUF012 (The whole processor's.)


_CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_PINPOINTS = [[168, 336], [336, 168], [336, 336], [504, 168], [168, 504]]

# As their makers released them.
RELEASED = {
    "gemma-3": Settings("gemma3", {"size": square(896)}, {"image_seq_length": 256}),
    "llava-1.5": Settings("llava", {"size": {"shortest_edge": 336}, "crop_size": square(336)}, _CLIP),
}
# Each of these differs from its class's defaults, and from the others in how it cuts a picture.
UNLIKE = {
    "squashed": Settings("gemma3", {"size": square(448)}, {"image_seq_length": 64}),
    "centre-crop": Settings("llava", {"size": {"shortest_edge": 300}, "crop_size": square(252)}, _CLIP),
    "padded-square": Settings(
        "llava", {"size": {"shortest_edge": 280}, "crop_size": square(280), "do_pad": True}, _CLIP
    ),
    "any-resolution": Settings(
        "llava_next",
        {"size": {"shortest_edge": 168}, "crop_size": square(168), "image_grid_pinpoints": _PINPOINTS},
        _CLIP,
    ),
    "tiles-by-aspect": Settings("internvl", {"size": square(224), "max_patches": 6}, {"image_seq_length": 64}),
    "merged-patches": Settings("qwen2_5_vl", {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 700}}),
    "larger-patches": Settings("qwen3_5", {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 500_000}}),
    "row-breaks": Settings("mistral3", {"size": {"longest_edge": 640}, "patch_size": square(16)}, {"patch_size": 16}),
    "padded-tiles": Settings("llama4", {"size": square(224), "max_patches": 8}),
    "empty-tiles": Settings("mllama", {"size": square(280), "max_image_tiles": 3}),
    "token-limit": Settings("gemma4", {"max_soft_tokens": 560}),
    "tiles-of-patches": Settings("lfm2_vl", {"max_tiles": 4, "max_image_tokens": 128}),
    "patch-pictures": Settings("kimi_k25", {"patch_size": 16}),
    "letterbox": Settings("janus", {"size": square(320)}, {"num_image_tokens": 400}),
    "resampler": Settings("idefics2", {"size": {"shortest_edge": 256, "longest_edge": 512}}, {"image_seq_len": 16}),
    "own-normalization": Settings(
        "paligemma", {"size": square(448), "image_seq_length": 1024, "image_mean": [0.2, 0.4, 0.6]}
    ),
}
# The probe does not fit these.
UNFIT = {
    "packed-crops": Settings("minicpmv4_6", {}),
    "standardized": Settings("pix2struct", {}),
}


def write_settings_files(name, folder):
    """Write the files of one of the models above, with no tokenizer and no weights, and return the folder's path."""
    settings = (RELEASED | UNLIKE | UNFIT)[name]
    class_names = IMAGE_PROCESSOR_MAPPING_NAMES[settings.model_type]
    getattr(tf, class_names["torchvision"])(**settings.image).save_pretrained(folder)
    tf.AutoConfig.for_model(settings.model_type).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings.whole))
    return str(folder)
