"""The `Checkpoint`, which holds all that is known about a model before it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.settings import ModelEntry, Server
from vlmdemo.engine.checkpoints import hub
from vlmdemo.families.catalog import FAMILIES, RELEASES, AutoBudget, Release
from vlmdemo.families.family import Family, Runner
from vlmdemo.families.files import SettingsFiles
from vlmdemo.families.formats.table import choose_format, make_grounding
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.page_prompts import choose_page_prompt
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.media import Media

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_QUANTIZATION_LABELS = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX", "hqq": "HQQ", "fp8": "FP8"}


class Quantization(NamedTuple):
    """The format of weights that are stored quantized."""

    method: str
    # The precision that bitsandbytes' layers run in. FP8 has none, since it is expanded to the device's dtype.
    precision: str | None = None

    @property
    def label(self) -> str:
        return _QUANTIZATION_LABELS.get(self.method, self.method)

    @property
    def can_run_locally(self) -> bool:
        return self.method in ("bitsandbytes", "fp8")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model as it was when it was resolved. It never reads the model's files, so it cannot change under a job."""

    id: str  # A hub id, a folder, or the name of the model's entry if it has one.
    family: Family
    geometry: Geometry
    model_type: str | None = None  # That of its config.json, if that has been read.
    auto_budget: AutoBudget | None = None  # What the budget "auto" stands for. None means the model's own default.
    release: Release | None = None  # Its row in the catalog.
    folder: Path | None = None  # Where its config.json and other files are, once they are on this machine.
    is_local: bool = False  # Whether `folder` is the user's own, and not a snapshot in the hub's cache.
    quantization: Quantization | None = None
    entry: ModelEntry | None = None  # Its entry, if the owner has listed it or added its server.
    adapter_folder: Path | None = None  # Where the entry's peft adapter is, once it is on this machine.
    revision: str | None = None  # See `read_revision`. None before the download, and for a server, which does not say.
    has_weights: bool = False
    has_tokenizer: bool = False

    @classmethod
    def from_release(cls, release: Release) -> "Checkpoint":
        """Return the checkpoint as the catalog describes it, with none of its files."""
        return cls(
            id=release.id, family=release.family, geometry=release.geometry, auto_budget=release.auto, release=release
        )

    @property
    def repo(self) -> hub.Repo:
        """The hub repository or the folder that has this model's files. A served model may use its `like`'s."""
        if self.entry and self.entry.server and self.entry.like:
            return hub.Repo(self.entry.like)
        if self.entry:
            return hub.Repo(self.entry.id, self.entry.revision)
        return hub.Repo(self.id)

    @property
    def adapter(self) -> hub.Repo | None:
        """Where the entry's peft adapter comes from, if it has one."""
        if self.entry and self.entry.adapter:
            return hub.Repo(self.entry.adapter, self.entry.adapter_revision)
        return None

    @property
    def server(self) -> Server | None:
        return self.entry.server if self.entry else None

    @property
    def runner(self) -> Runner:
        """What computes its answers: our own decode loop ("decoder"), transformers ("generate"), or a server."""
        return "server" if self.server else self.family.local_runner

    @property
    def is_downloaded(self) -> bool:
        """Whether the weights and any adapter are on this machine."""
        lacks_adapter = self.adapter is not None and self.adapter_folder is None
        return self.has_weights and not lacks_adapter

    @property
    def source(self) -> str | None:
        """What the entry's name stands for, such as "owner/model + adapter". None if that adds nothing to the name."""
        if self.entry is None:
            return None
        names = []
        for location in (self.entry.id, self.entry.adapter):
            if location:
                is_folder = Path(location).is_absolute()
                names.append(short_name(location) if is_folder else location)
        source = " + ".join(names)
        if self.server and self.server.served_as != self.entry.id:
            source += f", served as {self.server.served_as}"
        return None if source == self.id else source

    @property
    def settings_file(self) -> str | None:
        """The vlmdemo settings file that defines this model. None if there is none, or if it only lists the id."""
        if self.entry is None:
            return None
        plain_entry = ModelEntry(name=self.entry.id, id=self.entry.id)
        return None if self.entry == plain_entry else self.entry.file

    @property
    def why_no_attention(self) -> str:
        """Why its attention cannot be shown, in words that follow the model's name. Empty if it can be shown."""
        if self.server:
            return "runs on a server, which does not tell its attention"
        if self.runner != "decoder":
            return "is not of the four families, so its attention cannot be placed"
        return ""

    @property
    def mark_format(self) -> str:
        """The name of the format in which it writes boxes and points. Empty if that is its family's."""
        if self.family in FAMILIES:
            return ""
        return choose_format(self.model_type, self._list_names())

    def _list_names(self) -> list[str]:
        """Return the names that may tell which model this is, the most telling first."""
        names = [self.repo.id]  # For a served model, this is what it is said to be like.
        if self.entry:
            names += [self.entry.like or "", self.entry.id]
        if self.server:
            names.append(self.server.served_as)
        return [short_name(name) for name in names]

    @property
    def page_prompt(self) -> str:
        """The prompt with which it is asked to convert a page."""
        return choose_page_prompt([*self._list_names(), self.model_type or ""])

    def phrase_tasks(self, turns: Sequence[Turn], system: str) -> tuple[list[Turn], str]:
        """Return the turns and the system prompt, with each task put in this model's words."""
        turns = [
            replace(turn.wrap_text(before=f"{self.page_prompt} "), task=None) if turn.is_conversion else turn
            for turn in turns
        ]
        return self.get_grounding().phrase_tasks(turns, system)

    def choose_box_format(self, requested: str | None) -> str | None:
        """Return the box format that a request states, or else the one that the model's entry does."""
        return requested or (self.entry.box_format if self.entry else None)

    def get_grounding(self, box_format: str | None = None, task: str | None = None) -> Grounding:
        """Return how it is asked to point, and how its answer to `task` is read."""
        return make_grounding(self.family, self.mark_format, self.choose_box_format(box_format), task)

    def why_not(self, task: str) -> str | None:
        """Return a message that says why the model cannot do a task and which families can, or None if it can."""
        grounding = self.get_grounding()
        if grounding.can_do(task):
            return None
        able_families = [family.name for family in FAMILIES if family.grounding.can_do(task)]
        return f"{short_name(self.id)} cannot {task}: {grounding.limitation}. {_join_with_and(able_families)} can."

    def check_runnable(self) -> None:
        """Refuse weights whose quantization cannot run on this machine.

        `resolve` does not do this, because a server may run any format, and showing a layout needs no weights.
        """
        if self.server or self.quantization is None or self.quantization.can_run_locally:
            return
        base_model = self._guess_unquantized_release() or "the model that it was made from"
        raise UserError(
            f"{self.id} is quantized with {self.quantization.label}, which vlmdemo cannot run. Choose {base_model} and "
            "switch on 4-bit (--4bit), or put this one on a server such as vLLM and give its url in the settings."
        )

    def uses_4bit(self, requested: bool) -> bool:
        """Return whether the model is loaded in 4-bit. A precision in the owner's entry overrides the request's."""
        if self.entry and self.entry.precision:
            return self.entry.precision == "4bit"
        return requested

    def plan(self, media: Sequence[Media], options: Options, device_kind: str) -> list[Visual]:
        """Return each input with the layout that this model gives it under these options."""
        budget = self.resolve_budget(options.budget, device_kind)
        return plan(self.geometry, media, budget, options.pruning, options.trim, options.frames)

    def resolve_budget(self, budget: Budget, device_kind: str) -> int | None:
        """Return the number of visual tokens that a budget stands for, or None for the model's released setting."""
        if budget == "released":
            return None
        if budget != "auto":
            return budget
        if self.auto_budget is None:
            return None
        if self.server:  # A server is assumed to have a GPU, whatever this machine has.
            return self.auto_budget.cuda
        return getattr(self.auto_budget, device_kind)

    def _guess_unquantized_release(self) -> str | None:
        """Return the longest id in the catalog whose name is a part of this model's name."""
        own_name = short_name(self.repo.id).lower()
        other_ids = [release.id for release in RELEASES if release.id != self.repo.id]
        matching_ids = [release_id for release_id in other_ids if short_name(release_id).lower() in own_name]
        return max(matching_ids, key=len, default=None)


def short_name(model_id: str) -> str:
    """Return the last part of a hub id or of a folder's path."""
    return Path(model_id).name or model_id


def read_quantization(files: SettingsFiles) -> Quantization | None:
    """Return the quantization that a model's config states, or None if its weights are not quantized."""
    if "quantization" in files.config:  # This is MLX's own key. It comes first, since MLX may copy the other one too.
        return Quantization("mlx")
    config = files.config.get("quantization_config") or files.text.get("quantization_config")
    if not config:
        return None
    if config.get("load_in_4bit") or config.get("_load_in_4bit"):
        quant_type = config.get("bnb_4bit_quant_type", "fp4")
        return Quantization("bitsandbytes", f"4bit-{quant_type}")
    if config.get("load_in_8bit") or config.get("_load_in_8bit"):
        return Quantization("bitsandbytes", "8bit-bitsandbytes")
    method = config.get("quant_method") or "a method that it does not name"
    return Quantization(str(method).lower())


def _join_with_and(names: Sequence[str]) -> str:
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"
