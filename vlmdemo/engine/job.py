"""A checked request, as the local, ZeroGPU and remote backends take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Request


@dataclass(frozen=True)
class Job:
    """Picklable, and checked already."""

    kind: Literal["load", "prepare", "answer", "attention"]
    checkpoint: Checkpoint
    request: Request
    visuals: Sequence[Visual]
    answer_prefix: tuple[int, ...] = ()  # the answer so far: to go on from, or to find the next token's attention
    stop_on_repeat: bool = False
    default_length: bool = False  # the user set none
    relative: bool = False  # attention is that of the middle layers, and comes with a neutral prompt's

    @property
    def new_tokens(self) -> int:
        """The most that it generates."""
        return (self.request.options.max_new_tokens or 0) - len(self.answer_prefix) if self.kind == "answer" else 0
