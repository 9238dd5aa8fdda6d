"""Tokens that stand in for those with which a model would open or end a JSON value, where the shape forbids them.

A model ends a value and begins what follows with one token, such as `",`. After an object's last field the shape
forbids that token. If it were only ruled out, the next best would usually be more text, and the value would run on.
"""

import re

import torch
from torch import Tensor

_ENDS_STRING = re.compile(rb'"[\s,\]}]')
_ENDS_NUMBER = re.compile(rb"\s*(?:[,\]}]|\Z)")
# Brackets come first, because a model that ends a number with a line break has left out the comma on purpose.
_AFTER_NUMBER = (b"}", b"]", b",")


class StandIns:
    """Tokens, each with its stand-ins, best first."""

    def __init__(self, stand_ins: dict[int, list[int]]) -> None:
        width = 1 + max(map(len, stand_ins.values()), default=0)
        # Each row begins with the token itself, and is padded with it.
        rows = [[token, *others] + [token] * (width - 1 - len(others)) for token, others in stand_ins.items()]
        self._rows = torch.tensor(rows, dtype=torch.long).view(len(rows), width)

    def redirect(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """Add the probability of each forbidden token to that of its first allowed stand-in."""
        rows = self._rows[(self._rows < len(logits)).all(dim=1)]
        first_allowed = (allowed[rows] != 0).byte().argmax(dim=1)  # 0 if the token itself is allowed, or nothing is
        (moved,) = first_allowed.nonzero(as_tuple=True)
        forbidden = rows[moved, 0]
        stand_ins, groups = rows[moved, first_allowed[moved]].unique(return_inverse=True)
        in_group = groups == torch.arange(len(stand_ins))[:, None]  # [stand-ins, forbidden]

        forbidden, stand_ins, in_group = (tensor.to(logits.device) for tensor in (forbidden, stand_ins, in_group))
        gained = torch.where(in_group, logits[forbidden].float(), -torch.inf).logsumexp(dim=1)
        totals = torch.logaddexp(logits[stand_ins].float(), gained)
        return logits.index_copy(0, stand_ins, totals.to(logits.dtype))


def find_endings(ids: dict[bytes, int]) -> tuple[StandIns, StandIns]:
    """Return the stand-ins for tokens that end a string, and for those that end a number."""
    after_number = [ids[spelling] for spelling in _AFTER_NUMBER if spelling in ids]

    def find_prefixes(spelling: bytes) -> list[int]:
        prefixes = (spelling[:length] for length in range(len(spelling) - 1, 0, -1))
        return [ids[prefix] for prefix in prefixes if prefix in ids]

    of_strings, of_numbers = {}, {}
    for spelling, token in ids.items():
        if _ENDS_STRING.search(spelling):
            of_strings[token] = find_prefixes(spelling)
        if _ENDS_NUMBER.match(spelling):
            of_numbers[token] = find_prefixes(spelling) + after_number
    return StandIns(of_strings), StandIns(of_numbers)
