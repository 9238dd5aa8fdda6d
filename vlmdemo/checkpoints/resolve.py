import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from vlmdemo.catalog import RELEASES, AutoBudget, Release, find_release
from vlmdemo.checkpoints import hub
from vlmdemo.conversation import Budget, Options
from vlmdemo.errors import UserError, first_line
from vlmdemo.families import FAMILIES
from vlmdemo.families.family import Family
from vlmdemo.families.files import SettingsFiles, weight_files
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Media

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    id: str
    family: Family
    geometry: Geometry
    auto: AutoBudget
    release: Release | None
    folder: Path | None = None  # where its settings files are, once they are here
    local: bool = False
    stored_precision: str | None = None  # of a checkpoint that is already quantized

    @classmethod
    def of(cls, release: Release) -> "Checkpoint":
        """As the catalog has it."""
        return cls(release.id, release.family, release.geometry, release.auto, release)

    @property
    def downloaded(self) -> bool:
        if self.folder is None or not all(path.exists() for path in weight_files(self.folder)):
            return False
        return self.local or hub.is_complete(self.id, self.folder)

    @property
    def revision(self) -> str | None:
        """The hub's commit; for a local folder, a stamp of its files' names, sizes and times."""
        if self.folder is None or not self.local:
            return self.folder.name if self.folder else None
        paths = sorted(path for path in self.folder.iterdir() if path.suffix in hub.WANTED and path.exists())
        stamp = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return "local-" + sha256(repr(stamp).encode()).hexdigest()[:12]

    def plan(self, media: Sequence[Media], options: Options, device_kind: str) -> list[Visual]:
        return plan(self.geometry, media, self.budget(options.budget, device_kind), options.pruning)

    def why_not(self, task: str) -> str | None:
        """Why the model cannot do a task, and which can."""
        if self.family.grounding.can(task):
            return None
        able = " and ".join(", ".join(each.name for each in FAMILIES if each.grounding.can(task)).rsplit(", ", 1))
        return f"{short_name(self.id)} cannot {task}: {self.family.grounding.limit}. {able} can."

    def budget(self, budget: Budget, device_kind: str) -> int | None:
        """The number that a budget stands for; None for the released setting."""
        if budget == "auto":
            return getattr(self.auto, device_kind)
        return None if budget == "released" else budget


def short_name(model_id: str) -> str:
    return Path(model_id).name or model_id


def resolve(model_id: str) -> Checkpoint:
    """Touches the network only for a hub id that is neither in the catalog nor in the cache, and then for a few kB."""
    model_id = model_id.strip()
    if not model_id:
        raise UserError("No model was named. Give a hub id such as owner/name, or a local folder.")
    if _is_folder(model_id):
        return _read(model_id, Path(model_id).expanduser().resolve(), None, local=True)
    if not _HUB_ID.fullmatch(model_id):
        meant = [f" Did you mean {each.id}?" for each in RELEASES if short_name(each.id).lower() == model_id.lower()]
        raise UserError(f"{model_id} is neither a folder here nor a hub id of the form owner/name.{''.join(meant)}")
    release = find_release(model_id)
    model_id = release.id if release else model_id
    if folder := hub.cached_settings(model_id):
        return _read(model_id, folder, release)
    if release:
        return Checkpoint.of(release)
    return _read(model_id, hub.fetch_settings(model_id), None)


def find_nearby(model_id: str) -> Checkpoint | None:
    """What can be told of a model without the network, or None."""
    with suppress(UserError):
        if find_release(model_id) or _is_folder(model_id) or hub.cached_settings(model_id):
            return resolve(model_id)
    return None


def _is_folder(text: str) -> bool:
    try:
        return Path(text).expanduser().is_dir()
    except (OSError, RuntimeError):  # a name too long for the file system, or an unknown ~user
        return False


def _read(model_id: str, folder: Path, release: Release | None, local: bool = False) -> Checkpoint:
    files = SettingsFiles(folder)
    if not files.config:
        raise UserError(f"{model_id} has no config.json, so it is not a transformers checkpoint.")
    kind = files.config.get("model_type")
    family = next((family for family in FAMILIES if kind in family.model_types), None)
    if family is None:
        known = ", ".join(kind for family in FAMILIES for kind in family.model_types)
        raise UserError(f"{model_id} is of model type {kind!r}, which vlmdemo does not run. It runs {known}.")
    try:
        geometry = family.geometry.from_files(files)
        geometry.image((640, 480), None)  # so that a value of the wrong kind fails here, under this model's name
        width = int(files.text.get("hidden_size") or files.config.get("hidden_size") or 0)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The processor settings of {model_id} cannot be used ({first_line(error)}). Copy its base model's."
        ) from error
    # A fine-tune takes the automatic budget of the release it most resembles.
    kin = min((each for each in RELEASES if each.family is family), key=lambda each: abs(each.decoder.width - width))
    return Checkpoint(model_id, family, geometry, (release or kin).auto, release, folder, local, _precision(files))


def _precision(files: SettingsFiles) -> str | None:
    quantization = files.config.get("quantization_config")
    if not quantization:
        return None
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return f"4bit-{quantization.get('bnb_4bit_quant_type', 'fp4')}"
    return f"{quantization.get('bits', 8)}bit-{quantization.get('quant_method', 'bitsandbytes')}"
