"""Isaac, by Perceptron. It sees a picture whole, takes no video, and gives points, bounding boxes and polygons."""

from vlmdemo.families.family import Family
from vlmdemo.families.isaac.grounding import IsaacGrounding
from vlmdemo.families.isaac.layout import IsaacGeometry

__all__ = ["FAMILY", "IsaacGeometry"]

FAMILY = Family(
    name="Isaac",
    package=__name__,
    model_types=("isaac",),
    geometry=IsaacGeometry,
    needs_remote_code=True,
    aliases=("Isaac", "Perceptron", "Qwen", "Alibaba"),  # Its language model is Alibaba's Qwen3.
    kept_out_of_4bit=("model.vision_embedding", "lm_head"),
    grounding=IsaacGrounding(),
)
