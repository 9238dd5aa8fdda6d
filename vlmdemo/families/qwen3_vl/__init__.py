"""Qwen3-VL, by Alibaba. It sees a picture whole, takes video, and gives points and bounding boxes."""

from vlmdemo.core.options import Sampling
from vlmdemo.families.family import Family
from vlmdemo.families.qwen3_vl.grounding import Qwen3VLGrounding
from vlmdemo.families.qwen3_vl.layout import Qwen3VLGeometry

__all__ = ["FAMILY", "Qwen3VLGeometry"]

FAMILY = Family(
    name="Qwen3-VL",
    package=__name__,
    model_types=("qwen3_vl", "qwen3_vl_moe"),
    geometry=Qwen3VLGeometry,
    aliases=("Qwen", "Tongyi", "Alibaba Cloud", "Alibaba", "通义千问", "阿里云"),
    kept_out_of_4bit=("model.visual", "lm_head"),
    grounding=Qwen3VLGrounding(),
    vllm_reasoning_parser="qwen3",
    # From "Generation Hyperparameters" in Qwen3-VL's README.
    sampling=Sampling(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5),
    thinking_sampling=Sampling(temperature=0.6, top_p=0.95, top_k=20),
)
