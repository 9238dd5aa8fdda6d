"""Lets a model end a JSON value when it wants to, even if the schema forbids the token that it would do that with.

A model often ends a value and begins what follows with one token, such as `",`. After an object's last field, the
schema forbids that token. If it were only masked, the next best would usually be more text, and the value would run
on. So its probability goes to a *stand-in*: an allowed token that ends the value too, such as `"`.
"""

import re

import torch
from torch import Tensor

_ENDS_STRING = re.compile(rb'"[\s,\]}]')
_ENDS_NUMBER = re.compile(rb"\s*(?:[,\]}]|\Z)")
# From best to worst. A model that follows a number with a line break and no comma means to close the object or list.
_AFTER_NUMBER = (b"}", b"]", b",")


class StandIns:
    """A table of tokens, each with its stand-ins from best to worst."""

    def __init__(self, stand_ins_by_token: dict[int, list[int]]) -> None:
        width = 1 + max((len(stand_ins) for stand_ins in stand_ins_by_token.values()), default=0)
        rows = []
        for token, stand_ins in stand_ins_by_token.items():
            row = [token, *stand_ins]
            padding = [token] * (width - len(row))
            rows.append(row + padding)
        # Each row is a token, then its stand-ins, then the token again as padding.
        self._table = torch.tensor(rows, dtype=torch.long).view(len(rows), width)

    def redirect(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """Return the logits with each forbidden token's probability added to that of its first allowed stand-in.

        Both arguments are [vocabulary]. `allowed` is on the CPU, and is 0 for the forbidden tokens.
        """
        has_logits = (self._table < len(logits)).all(dim=1)  # A tokenizer may have tokens that have no logit.
        table = self._table[has_logits]

        # Find each row's first allowed column. That is 0 if the token itself is allowed, or if nothing in the row is.
        is_allowed = allowed[table] != 0
        columns = is_allowed.byte().argmax(dim=1)
        (redirected_rows,) = columns.nonzero(as_tuple=True)
        sources = table[redirected_rows, 0]
        target_per_source = table[redirected_rows, columns[redirected_rows]]

        # Several forbidden tokens may have the same stand-in.
        targets, target_indexes = target_per_source.unique(return_inverse=True)
        goes_to_target = target_indexes == torch.arange(len(targets))[:, None]  # [targets, sources]

        sources = sources.to(logits.device)
        targets = targets.to(logits.device)
        goes_to_target = goes_to_target.to(logits.device)

        # Probabilities are added in log space.
        incoming_logits = torch.where(goes_to_target, logits[sources].float(), -torch.inf).logsumexp(dim=1)
        target_logits = torch.logaddexp(logits[targets].float(), incoming_logits)
        return logits.index_copy(0, targets, target_logits.to(logits.dtype))


def find_string_stand_ins(ids_by_spelling: dict[bytes, int]) -> StandIns:
    """Return the stand-ins for the tokens that end a string and go on. They are each token's own prefixes."""
    stand_ins_by_token = {}
    for spelling, token in ids_by_spelling.items():
        if _ENDS_STRING.search(spelling):
            stand_ins_by_token[token] = _find_prefix_tokens(spelling, ids_by_spelling)
    return StandIns(stand_ins_by_token)


def find_number_stand_ins(ids_by_spelling: dict[bytes, int]) -> StandIns:
    """Return the stand-ins for the tokens that end a number: their prefixes, then whatever else can follow one."""
    after_number = [ids_by_spelling[spelling] for spelling in _AFTER_NUMBER if spelling in ids_by_spelling]
    stand_ins_by_token = {}
    for spelling, token in ids_by_spelling.items():
        if _ENDS_NUMBER.match(spelling):
            stand_ins_by_token[token] = _find_prefix_tokens(spelling, ids_by_spelling) + after_number
    return StandIns(stand_ins_by_token)


def _find_prefix_tokens(spelling: bytes, ids_by_spelling: dict[bytes, int]) -> list[int]:
    """Return the tokens that spell a shorter prefix of `spelling`, with the longest first."""
    prefixes = [spelling[:length] for length in reversed(range(1, len(spelling)))]
    return [ids_by_spelling[prefix] for prefix in prefixes if prefix in ids_by_spelling]
