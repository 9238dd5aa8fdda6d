"""What the selector and `vlmdemo models` say of each model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, hub, resolve
from vlmdemo.engine.checkpoints.timeouts import skip_silent_hub
from vlmdemo.engine.local.pool import Pool
from vlmdemo.families.catalog import FAMILIES, RELEASES, choose_model_for_device
from vlmdemo.families.files import list_weight_files
from vlmdemo.families.other import OTHER


@dataclass(frozen=True)
class ModelInfo:
    model: str
    family: str
    download_bytes: int | None  # None where the hub cannot be asked
    memory_bytes: int  # the weights alone
    memory_4bit_bytes: int
    fits: bool  # with room to work
    fits_4bit: bool
    downloaded: bool
    licence: str | None  # None outside the catalog
    commercial: bool | None
    video: bool
    default: bool
    remote: bool  # it runs on a server, and takes nothing here
    fixed_precision: str | None  # full or 4bit, where the owner has chosen

    @property
    def terms(self) -> str:
        if self.licence is None:
            return "see its card"
        return self.licence if self.commercial else f"{self.licence}, non-commercial"


def describe_model(checkpoint: Checkpoint, pool: Pool, settings: Settings) -> ModelInfo:
    checkpoint.check_runnable()
    release = checkpoint.release
    return ModelInfo(
        model=checkpoint.id,
        family=checkpoint.family.name,
        download_bytes=_download_bytes(checkpoint),
        memory_bytes=pool.estimate_weights_bytes(checkpoint, False),
        memory_4bit_bytes=pool.estimate_weights_bytes(checkpoint, True),
        fits=pool.can_fit(checkpoint, False),
        fits_4bit=pool.can_fit(checkpoint, True),
        downloaded=not checkpoint.server and (checkpoint.is_downloaded or pool.find(checkpoint, False) is not None),
        licence=release.licence if release else None,
        commercial=release.commercial if release else None,
        video=checkpoint.geometry.can_receive_video,
        default=checkpoint.id == choose_default_model(pool, settings),
        remote=checkpoint.server is not None,
        fixed_precision=checkpoint.entry.precision if checkpoint.entry else None,
    )


def describe_models(models: Sequence[str], pool: Pool, settings: Settings) -> list[ModelInfo]:
    """In the order of the families. A model that can no longer be resolved is left out."""
    found = {}
    for model in models:
        with suppress(UserError), skip_silent_hub():
            checkpoint = resolve(model)
            found[checkpoint.id] = describe_model(checkpoint, pool, settings)
    order = [family.name for family in (*FAMILIES, OTHER)]
    return sorted(found.values(), key=lambda each: order.index(each.family))


def list_offered_models(settings: Settings) -> list[str]:
    """To someone on this machine: the owner's list, then the catalog."""
    return list(
        dict.fromkeys([*settings.listed, *(each.name for each in settings.entries), *(each.id for each in RELEASES)])
    )


def choose_default_model(pool: Pool, settings: Settings) -> str:
    return (
        settings.listed[0]
        if settings.listed
        else choose_model_for_device(pool.device.kind, pool.device.largest_card_bytes())
    )


def _download_bytes(checkpoint: Checkpoint) -> int | None:
    if checkpoint.server:
        return None
    if checkpoint.release:
        return checkpoint.release.download_bytes
    if checkpoint.is_local and not checkpoint.is_downloaded:
        return None
    if checkpoint.is_downloaded and checkpoint.folder:
        return sum(path.stat().st_size for path in list_weight_files(checkpoint.folder) if path.exists())
    with suppress(UserError), skip_silent_hub():
        return hub.read_download_bytes(checkpoint.repo)
    return None
