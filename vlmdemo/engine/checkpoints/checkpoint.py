"""All that is known of a model before it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.settings import ModelEntry, Server
from vlmdemo.engine.checkpoints import hub
from vlmdemo.families.catalog import FAMILIES, RELEASES, AutoBudget, Release
from vlmdemo.families.family import Family, Runner
from vlmdemo.families.files import SettingsFiles
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Media

_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX", "hqq": "HQQ", "fp8": "FP8"}


class Quantization(NamedTuple):
    method: str
    precision: str | None = None  # what bitsandbytes' layers run in; FP8 is expanded to the device's dtype

    @property
    def name(self) -> str:
        return _NAMES.get(self.method, self.method)

    @property
    def runs_here(self) -> bool:
        return self.method in ("bitsandbytes", "fp8")


def stated_quantization(files: SettingsFiles) -> Quantization | None:
    if "quantization" in files.config:  # MLX's own key, beside which it may copy any other
        return Quantization("mlx")
    stated = files.config.get("quantization_config") or files.text.get("quantization_config")
    if not stated:
        return None
    if stated.get("load_in_4bit") or stated.get("_load_in_4bit"):
        return Quantization("bitsandbytes", f"4bit-{stated.get('bnb_4bit_quant_type', 'fp4')}")
    if stated.get("load_in_8bit") or stated.get("_load_in_8bit"):
        return Quantization("bitsandbytes", "8bit-bitsandbytes")
    return Quantization(str(stated.get("quant_method") or "a method that it does not name").lower())


ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    """A model as it was when it was resolved. Nothing here reads the disk, so it never changes under a job."""

    id: str
    family: Family
    geometry: Geometry
    auto: AutoBudget | None  # None: pictures go at their own size
    release: Release | None
    folder: Path | None = None  # where its settings files are, once they are here
    is_local: bool = False
    quantization: Quantization | None = None  # of a checkpoint that is stored quantized
    entry: ModelEntry | None = None  # where the owner has listed it; `id` is then the entry's name
    adapter_folder: Path | None = None  # once the entry's adapter is here
    revision: str | None = None  # see `read_revision`; None before the download, and for a server, which does not say
    has_weights: bool = False
    has_tokenizer: bool = False

    @classmethod
    def of(cls, release: Release) -> "Checkpoint":
        """As the catalog has it."""
        return cls(release.id, release.family, release.geometry, release.auto, release)

    @property
    def repo(self) -> hub.Repo:
        return hub.Repo(self.entry.id, self.entry.revision) if self.entry else hub.Repo(self.id)

    @property
    def adapter(self) -> hub.Repo | None:
        return hub.Repo(self.entry.adapter, self.entry.adapter_revision) if self.entry and self.entry.adapter else None

    @property
    def server(self) -> Server | None:
        return self.entry.server if self.entry else None

    @property
    def runner(self) -> Runner:
        """What computes this model's answers. That is independent of whether it has a layout, and of its prompt."""
        return "server" if self.server else self.family.local_runner

    @property
    def is_downloaded(self) -> bool:
        return self.has_weights and (self.adapter is None or self.adapter_folder is not None)

    @property
    def source(self) -> str | None:
        """What the owner's name stands for, where that is more than the name. Folders go by their last part."""
        if self.entry is None:
            return None
        ids = filter(None, (self.entry.id, self.entry.adapter))
        source = " + ".join(short_name(each) if Path(each).is_absolute() else each for each in ids)
        if self.server and self.server.served_as != self.entry.id:
            source += f", served as {self.server.served_as}"
        return None if source == self.id else source

    @property
    def settings_file(self) -> str | None:
        """The one without which its name would mean something else, or nothing."""
        entry = self.entry
        return entry.file if entry and entry != ModelEntry(entry.id, entry.id) else None

    def check_runnable(self) -> None:
        """A server may run any format, and the tile view needs none."""
        if self.server or self.quantization is None or self.quantization.runs_here:
            return
        name = short_name(self.repo.id).lower()
        bases = [each.id for each in RELEASES if short_name(each.id).lower() in name and each.id != self.repo.id]
        base = max(bases, key=len, default="the model that it was made from")
        raise UserError(
            f"{self.id} is quantized with {self.quantization.name}, which vlmdemo cannot run. Choose {base} and "
            "switch on 4-bit (--4bit), or put this one on a server such as vLLM and give its url in the settings."
        )

    def uses_4bit(self, asked: bool) -> bool:
        """The owner's choice wins over the visitor's."""
        return self.entry.precision == "4bit" if self.entry and self.entry.precision else asked

    def plan(self, media: Sequence[Media], options: Options, device_kind: str) -> list[Visual]:
        return plan(
            self.geometry, media, self.resolve_budget(options.budget, device_kind), options.pruning, options.trim
        )

    def why_not(self, task: str) -> str | None:
        """Why the model cannot do a task, and which can."""
        if self.family.grounding.can_do(task):
            return None
        able = " and ".join(", ".join(each.name for each in FAMILIES if each.grounding.can_do(task)).rsplit(", ", 1))
        return f"{short_name(self.id)} cannot {task}: {self.family.grounding.limitation}. {able} can."

    @property
    def why_no_attention(self) -> str:
        if self.server:
            return "runs on a server, which does not tell its attention"
        return "" if self.runner == "decoder" else "is not of the four families, so its attention cannot be placed"

    def resolve_budget(self, budget: Budget, device_kind: str) -> int | None:
        """The number that a budget stands for; None for the released setting."""
        if budget == "auto":
            return self.auto and (self.auto.cuda if self.server else getattr(self.auto, device_kind))
        return None if budget == "released" else budget


def short_name(model_id: str) -> str:
    return Path(model_id).name or model_id
