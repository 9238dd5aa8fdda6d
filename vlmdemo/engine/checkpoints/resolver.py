"""A model's name to its checkpoint."""

import re
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import ModelEntry
from vlmdemo.engine.checkpoints import hub
from vlmdemo.engine.checkpoints.checkpoint import ADAPTER_FILES, Checkpoint, short_name, stated_quantization
from vlmdemo.engine.checkpoints.registry import find_entry, listed_names
from vlmdemo.engine.checkpoints.revision import read_revision
from vlmdemo.engine.checkpoints.servers import Kind, kind_of
from vlmdemo.families.catalog import FAMILIES, RELEASES, Release, find_release
from vlmdemo.families.family import Family
from vlmdemo.families.files import SettingsFiles, list_weight_files
from vlmdemo.families.other import OTHER
from vlmdemo.families.other.layout import UnknownGeometry

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/(?!(datasets|spaces|collections)/)(?P<id>{_HUB_ID.pattern})"
    r"(/(tree|blob|resolve)/(?P<revision>[^/?#]+))?([/?#].*)?",
    re.ASCII | re.IGNORECASE,
)

_unknown: set[ModelEntry] = set()  # so that the hub is asked about each only once


def resolve(model_id: str) -> Checkpoint:
    """Touches the network only for a hub id that is neither in the catalog nor in the cache, and then for a few kB."""
    checkpoint = _resolve_name(parse_model_id(model_id))
    return replace(
        checkpoint,
        revision=read_revision(checkpoint),
        has_weights=_has_weights(checkpoint),
        has_tokenizer=_has_tokenizer(checkpoint),
    )


def needs_hub(model_id: str) -> bool:
    """Return whether `resolve` would have to ask the hub about this model."""
    model_id = parse_model_id(model_id)
    entry = find_entry(model_id)
    repo = hub.Repo(entry.id, entry.revision) if entry else hub.Repo(model_id)
    if entry in _unknown or _is_folder(repo.id) or find_release(repo.id) or not _HUB_ID.fullmatch(repo.id):
        return False
    try:
        return hub.cached_settings(repo) is None
    except UserError:  # the hub's client refuses such an id without asking
        return False


def _has_weights(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    if folder is None or not all(path.exists() for path in list_weight_files(folder)):
        return False
    return checkpoint.is_local or hub.is_complete(checkpoint.repo, folder)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    if folder is None or not ((folder / "tokenizer.json").exists() or _has_weights(checkpoint)):
        return False
    return checkpoint.is_local or hub.is_complete(checkpoint.repo, folder, weights=False)


def _resolve_name(model_id: str) -> Checkpoint:
    entry = find_entry(model_id)
    if entry is None:
        return _resolve(model_id, None)
    base = _on_server(entry) if entry.server else _resolve(entry.id, entry.revision)
    geometry = base.geometry
    if entry.server:
        api, context = kind_of(entry.server) if geometry.has_layout else Kind("openai")
        geometry = replace(geometry, server_api=api, context=context or geometry.context)
        entry = replace(entry, server=replace(entry.server, api=api))
    entry = replace(entry, id=base.id)
    return replace(base, id=entry.name, geometry=geometry, entry=entry, adapter_folder=_adapter_folder(entry))


def _on_server(entry: ModelEntry) -> Checkpoint:
    """A server may run anything, under any name."""
    if entry not in _unknown:
        with suppress(UserError):
            if (found := _resolve(entry.id, entry.revision)).geometry.has_layout:
                return found
        _unknown.add(entry)
    return Checkpoint(entry.id, OTHER, UnknownGeometry(), None, None)


def parse_model_id(text: str) -> str:
    """A model's id, from itself or from the address of its page on the hub."""
    if not (found := _HUB_PAGE.fullmatch(text.strip())):
        return text.strip()
    if found["revision"] not in (None, "main"):
        raise UserError(f"That address is of revision {found['revision']}. List the model with it in the settings.")
    return found["id"]


def _adapter_folder(entry: ModelEntry) -> Path | None:
    if entry.adapter is None:
        return None
    if not _is_folder(entry.adapter):
        if not _HUB_ID.fullmatch(entry.adapter):
            raise UserError(f"The adapter {entry.adapter} is neither a folder here nor a hub id. Check the settings.")
        return hub.cached_folder(hub.Repo(entry.adapter, entry.adapter_revision), ADAPTER_FILES)
    if absent := [name for name in ADAPTER_FILES if not (Path(entry.adapter) / name).exists()]:
        raise UserError(f"The adapter {entry.adapter} has no {absent[0]}. Save it with peft's save_pretrained.")
    return Path(entry.adapter)


def _resolve(model_id: str, revision: str | None) -> Checkpoint:
    if not model_id:
        raise UserError("No model was named. Give a hub id such as owner/name, or a local folder.")
    if _is_folder(model_id):
        return _read(model_id, Path(model_id).expanduser().resolve(), None, local=True)
    if not _HUB_ID.fullmatch(model_id):
        meant = [each.id for each in RELEASES if short_name(each.id).lower() == model_id.lower()]
        hint = "".join(
            f" Did you mean {each}?" for each in meant or get_close_matches(model_id, listed_names(), 1, 0.8)
        )
        raise UserError(f"{model_id} is neither a folder here nor a hub id of the form owner/name.{hint}")
    release = find_release(model_id)
    model_id = release.id if release else model_id
    repo = hub.Repo(model_id, revision)
    if folder := hub.cached_settings(repo):
        return _read(model_id, folder, release)
    if release:
        return Checkpoint.of(release)
    return _read(model_id, hub.fetch_settings(repo), None)


def resolve_if_known(model_id: str) -> Checkpoint | None:
    """What can be told of a model without the network, or None."""
    with suppress(UserError):
        known = find_entry(model_id) or find_release(model_id) or _is_folder(model_id)
        if known or hub.cached_settings(hub.Repo(model_id)):
            return resolve(model_id)
    return None


def _is_folder(text: str) -> bool:
    try:
        return Path(text).expanduser().is_dir()
    except (OSError, RuntimeError):  # a name too long for the file system, or an unknown ~user
        return False


def _other(model_id: str, kind: object) -> Family:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    if str(kind) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise UserError(
            f"{model_id} is of model type {kind!r}, which transformers does not know as a vision-language model, and "
            "a checkpoint's own code is never run. Look for a version that ends in -hf, or put it on a server."
        )
    return OTHER


def _read(model_id: str, folder: Path, release: Release | None, local: bool = False) -> Checkpoint:
    files = SettingsFiles(folder)
    if not files.config:
        raise UserError(f"{model_id} has no config.json, so it is not a transformers checkpoint.")
    kind = files.config.get("model_type")
    family = next((family for family in FAMILIES if kind in family.model_types), None)
    family = family or _other(model_id, kind)
    try:
        geometry = family.geometry.from_files(files)
        geometry.lay_out_image(
            (640, 480), None
        )  # so that a value of the wrong kind fails here, under this model's name
        width = int(files.text.get("hidden_size") or files.config.get("hidden_size") or 0)
        quantization = stated_quantization(files)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The processor settings of {model_id} cannot be used ({first_line(error)}). Copy its base model's."
        ) from error
    if family is OTHER:
        return Checkpoint(model_id, family, geometry, None, None, folder, local, quantization)
    # A fine-tune takes the automatic budget of the release it most resembles.
    kin = min((each for each in RELEASES if each.family is family), key=lambda each: abs(each.decoder.width - width))
    return Checkpoint(model_id, family, geometry, (release or kin).auto, release, folder, local, quantization)
