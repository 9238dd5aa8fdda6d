"""Which models are offered, and what the page's selector and `vlmdemo models` say about each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, hub, resolve
from vlmdemo.engine.checkpoints.licence import Licence, read_card_licence
from vlmdemo.engine.checkpoints.timeouts import skip_unresponsive_hub
from vlmdemo.engine.local.pool import Pool
from vlmdemo.families.catalog import FAMILIES, RELEASES, choose_model_for_device, find_release
from vlmdemo.families.files import list_weight_files
from vlmdemo.families.other import OTHER


@dataclass(frozen=True)
class ModelInfo:
    """A model's size, licence and fit on this machine. The fields are the keys that `vlmdemo.models()` returns."""

    model: str
    family: str
    download_bytes: int | None  # None for a server, and where the hub cannot be asked.
    memory_bytes: int  # For the weights alone.
    memory_4bit_bytes: int
    fits: bool  # Whether the weights fit in memory, with room left to work.
    fits_4bit: bool
    downloaded: bool
    licence: str | None  # From the catalog or the model's card. None if neither states it.
    commercial: bool | None  # Whether the licence allows commercial use. None if that is not known.
    video: bool  # Whether it can be sent a clip as a video, and not only as separate frames.
    default: bool  # Whether it is the model that is used when none is named.
    remote: bool  # Whether it runs on a server, and so takes no disk or memory here.
    fixed_precision: str | None  # "full" or "4bit", if the settings file fixes it.

    @property
    def terms(self) -> str:
        """The licence, as a table of models shows it."""
        if self.licence is None:
            return "see its card"
        return Licence(self.licence, self.commercial).terms


def describe_model(checkpoint: Checkpoint, pool: Pool, settings: Settings) -> ModelInfo:
    """Return the model's facts, or raise a UserError if it is stored in a format that cannot run here."""
    checkpoint.check_runnable()
    licence = _find_licence(checkpoint)
    return ModelInfo(
        model=checkpoint.id,
        family=checkpoint.family.name,
        download_bytes=_find_download_bytes(checkpoint),
        memory_bytes=pool.estimate_weights_bytes(checkpoint, four_bit=False),
        memory_4bit_bytes=pool.estimate_weights_bytes(checkpoint, four_bit=True),
        fits=pool.can_fit(checkpoint, four_bit=False),
        fits_4bit=pool.can_fit(checkpoint, four_bit=True),
        downloaded=_is_on_this_machine(checkpoint, pool),
        licence=licence.name if licence else None,
        commercial=licence.commercial if licence else None,
        video=checkpoint.geometry.can_receive_video,
        default=checkpoint.id == choose_default_model(pool, settings),
        remote=checkpoint.server is not None,
        fixed_precision=checkpoint.entry.precision if checkpoint.entry else None,
    )


def describe_models(models: Sequence[str], pool: Pool, settings: Settings) -> list[ModelInfo]:
    """Return the models' facts, sorted by family. A model that can no longer be resolved is left out."""
    infos_by_id = {}  # Two names may stand for the same model.
    for model in models:
        with suppress(UserError), skip_unresponsive_hub():
            checkpoint = resolve(model)
            infos_by_id[checkpoint.id] = describe_model(checkpoint, pool, settings)
    family_names = [family.name for family in (*FAMILIES, OTHER)]
    return sorted(infos_by_id.values(), key=lambda info: family_names.index(info.family))


def list_offered_models(settings: Settings) -> list[str]:
    """Return the names that someone on this machine can choose from: those in the settings, and then the catalog."""
    # If the setting `models` is given, `listed` holds only those, and may lack some of the settings file's entries.
    entry_names = [entry.name for entry in settings.entries]
    catalog_ids = [release.id for release in RELEASES]
    return list(dict.fromkeys([*settings.listed, *entry_names, *catalog_ids]))


def choose_default_model(pool: Pool, settings: Settings) -> str:
    """Return the first model that the settings list, or else the catalog's choice for this device."""
    if settings.listed:
        return settings.listed[0]
    return choose_model_for_device(pool.device.kind, pool.device.largest_card_bytes())


def _find_licence(checkpoint: Checkpoint) -> Licence | None:
    entry = checkpoint.entry  # A served model's `release` and `repo` may be those of a model that it is only like.
    release = find_release(entry.id) if entry and entry.like else checkpoint.release
    if release:
        return Licence.from_release(release)
    return read_card_licence(hub.Repo(entry.id, entry.revision) if entry else checkpoint.repo)


def _is_on_this_machine(checkpoint: Checkpoint, pool: Pool) -> bool:
    """Return whether the weights are on disk or in memory.

    On ZeroGPU, the `spaces` package may delete a loaded model's files. The model's entry fixes its precision there, so
    `four_bit` makes no difference.
    """
    if checkpoint.server:
        return False
    return checkpoint.is_downloaded or pool.find(checkpoint, four_bit=False) is not None


def _find_download_bytes(checkpoint: Checkpoint) -> int | None:
    """Return the model's size from the catalog, the disk or the hub, or None if none of them tells it."""
    if checkpoint.server:
        return None
    if checkpoint.release:
        return checkpoint.release.download_bytes
    if checkpoint.is_local and not checkpoint.is_downloaded:
        return None
    if checkpoint.is_downloaded and checkpoint.folder:
        return sum(path.stat().st_size for path in list_weight_files(checkpoint.folder) if path.exists())
    try:
        with skip_unresponsive_hub():
            return hub.read_download_bytes(checkpoint.repo)
    except UserError:
        return None
