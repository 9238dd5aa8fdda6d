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
)
