"""All that differs between models. Importing this package does not import torch."""

from vlmdemo.families import idefics3, isaac, molmo2, qwen3_vl
from vlmdemo.families.family import Family

FAMILIES: tuple[Family, ...] = (qwen3_vl.FAMILY, molmo2.FAMILY, idefics3.FAMILY, isaac.FAMILY)
