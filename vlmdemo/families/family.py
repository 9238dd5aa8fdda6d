"""What a family states about itself, as data."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from vlmdemo.core.options import Sampling
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.grounding import Grounding

if TYPE_CHECKING:
    from vlmdemo.families.network import Network
    from vlmdemo.families.pixels import Pixels
    from vlmdemo.families.prompt import Prompter
    from vlmdemo.families.synthetic import SyntheticCheckpoint

# What computes an answer: our own decode loop, transformers' `generate`, or a server.
Runner = Literal["decoder", "generate", "server"]


@dataclass(frozen=True)
class Family:
    name: str
    package: str
    model_types: tuple[str, ...]
    geometry: type[Geometry]
    kept_out_of_4bit: tuple[str, ...]  # full module paths; any list replaces the default one, so name the head too
    grounding: Grounding = field(default_factory=Grounding, compare=False)
    aliases: tuple[str, ...] = ()  # what its models call themselves and their makers, the longest first
    needs_own_code: bool = False  # transformers cannot run it without the code in its checkpoint
    # Whether we build the prompt's tokens ourselves. If not, the model's own processor or its server does.
    writes_prompt: bool = True
    local_runner: Runner = "decoder"  # what runs it when it is not on a server
    float16_safe: bool = True
    sampling: Sampling = field(default_factory=Sampling)  # as its maker advises
    thinking_sampling: Sampling = field(default_factory=Sampling)  # likewise, for releases that always reason

    # The parts below import torch, so they are fetched only when a model is to run.

    @property
    def prompter(self) -> "type[Prompter]":
        return import_module(f"{self.package}.prompt").PROMPTER

    @property
    def pixels(self) -> "type[Pixels]":
        return import_module(f"{self.package}.pixels").PIXELS

    @property
    def network(self) -> "type[Network]":
        return import_module(f"{self.package}.network").NETWORK

    @property
    def synthetic(self) -> "type[SyntheticCheckpoint]":
        return import_module(f"{self.package}.synthetic").SYNTHETIC
