"""Molmo2, by Ai2. It sees a picture as overlapping crops, takes video, and gives points and tracks."""

from vlmdemo.families.family import Family
from vlmdemo.families.molmo2.grounding import Molmo2Grounding
from vlmdemo.families.molmo2.layout import Molmo2Geometry

__all__ = ["FAMILY", "Molmo2Geometry"]

FAMILY = Family(
    name="Molmo2",
    package=__name__,
    model_types=("molmo2",),
    geometry=Molmo2Geometry,
    aliases=("Molmo", "OLMo", "Ai2", "AI2", "Allen Institute for AI", "Allen Institute", "AllenAI"),
    kept_out_of_4bit=("model.vision_tower", "model.multi_modal_projector", "lm_head"),
    grounding=Molmo2Grounding(),
    has_two_way_media=True,
    vllm_flags=("--trust-remote-code",),  # vLLM takes the config and the processor from the release's own code.
    float16_safe=False,  # Its activations overflow.
)
