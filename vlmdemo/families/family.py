"""The record that describes one family, and that leads to the rest of its code.

A model has three independent aspects. The engine asks about each one separately, and never infers one from another:

- How we know how it cuts up a picture: `Layout.basis`.
- Whether we build its prompt: `Family.writes_prompt`. Its `Grounding` says how it is asked to point.
- What runs it: a server if the settings name one, and otherwise `Family.local_runner`.
"""

import threading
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

import_lock = threading.RLock()  # transformers' lazy imports are not safe on two threads at once.


@dataclass(frozen=True, kw_only=True)
class Family:
    """The facts about one family of models."""

    name: str
    # The dotted name of the package with its `prompt`, `pixels` and `network` modules. If `writes_prompt` is true, it
    # has a `synthetic` module too.
    package: str
    # The values of `model_type` in config.json that belong to it. An answer records its family by the first.
    model_types: tuple[str, ...]
    geometry: type[Geometry]
    # The full paths of the modules that 4-bit leaves as they are. Any such list replaces transformers' default one,
    # so it must name the output head too.
    kept_out_of_4bit: tuple[str, ...]
    grounding: Grounding = field(default_factory=Grounding, compare=False)
    # What its models call themselves and their makers. These are masked when a user votes on anonymous answers.
    aliases: tuple[str, ...] = ()
    # Whether we build the prompt's tokens ourselves. If not, the model's own processor or its server does.
    writes_prompt: bool = True
    local_runner: Runner = "decoder"  # What runs it when it is not on a server.
    # Whether the scripts that we export for it must trust the Python code in its checkpoint. We never run that code.
    needs_remote_code: bool = False
    has_two_way_media: bool = False  # Whether its visual tokens also attend to the visual tokens after them.
    vllm_flags: tuple[str, ...] = ()  # What it needs on vLLM's command line, beyond what `serving.py` gives to all.
    vllm_reasoning_parser: str | None = None  # vLLM's name for the format of its releases that always reason.
    float16_safe: bool = True  # If not, it runs in float32 on a device that prefers float16.
    sampling: Sampling = field(default_factory=Sampling)  # What its maker advises.
    thinking_sampling: Sampling = field(default_factory=Sampling)  # The same, for releases that always reason.

    # The classes below need torch or other slow imports, so their modules are imported on first use.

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
