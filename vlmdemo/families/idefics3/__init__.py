"""Idefics3 and SmolVLM, by Hugging Face. They see a picture as tiles, and cannot point. SmolVLM2 takes video."""

from vlmdemo.families.family import Family
from vlmdemo.families.idefics3.layout import Idefics3Geometry

__all__ = ["FAMILY", "Idefics3Geometry"]

FAMILY = Family(
    name="Idefics3 and SmolVLM",
    package=__name__,
    model_types=("idefics3", "smolvlm"),
    geometry=Idefics3Geometry,
    aliases=("Idefics", "IDEFICS", "SmolVLM", "SmolLM", "Hugging Face", "HuggingFace"),
    kept_out_of_4bit=("model.vision_model", "model.connector", "lm_head"),
)
