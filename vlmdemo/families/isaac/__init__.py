"""Isaac, by Perceptron. It sees a picture whole, takes no video, and gives points, bounding boxes and polygons."""

from vlmdemo.families.family import Family
from vlmdemo.families.isaac.grounding import IsaacGrounding
from vlmdemo.families.isaac.layout import IsaacGeometry

__all__ = ["FAMILY", "IsaacGeometry"]

# vLLM gives a model positions on three axes only if its config lists `mrope_section`, and no release's does. Without
# this, it silently runs Isaac with plain positions. It would also interleave the axes where a config says so, which
# Perceptron's code never does. vLLM replaces these sections by ones that fit the model's head size.
_VLLM_OVERRIDES = '{"text_config":{"rope_parameters":{"mrope_section":[32,16,16],"mrope_interleaved":false}}}'

FAMILY = Family(
    name="Isaac",
    package=__name__,
    model_types=("isaac",),
    geometry=IsaacGeometry,
    needs_remote_code=True,
    vllm_flags=("--trust-remote-code", "--hf-overrides", _VLLM_OVERRIDES),
    aliases=("Isaac", "Perceptron", "Qwen", "Alibaba"),  # Its language model is Alibaba's Qwen3.
    kept_out_of_4bit=("model.vision_embedding", "lm_head"),
    grounding=IsaacGrounding(),
)
