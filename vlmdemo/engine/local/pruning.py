"""Efficient Video Sampling: drop the video tokens that changed least since the frames before."""

from itertools import pairwise

import torch
from torch import Tensor

from vlmdemo.families.layout import Visual


def kept_mask(embeddings: Tensor, visual: Visual) -> Tensor:
    """From the tower's output, [tokens, width]. The first group is kept whole, and ties go to the earlier token."""
    groups = embeddings.split(visual.layout.group_tokens)
    changes = [torch.full((len(groups[0]),), torch.inf, dtype=torch.float32)]
    for before, group in pairwise(groups):
        changes.append(1 - torch.cosine_similarity(before.float(), group.float(), dim=-1).cpu())
    mask = torch.zeros(len(embeddings), dtype=torch.bool)
    mask[torch.cat(changes).argsort(descending=True, stable=True)[: visual.tokens]] = True
    return mask
