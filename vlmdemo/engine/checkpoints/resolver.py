"""Turns a model's name into a `Checkpoint`.

The name is tried as an entry in the registry, then as a local folder, and then as a hub id. The configuration of a hub
id comes from the hub's cache, or else from the catalog, or else from the hub itself.
"""

import re
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.paths import is_network_path
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.checkpoints import hub
from vlmdemo.engine.checkpoints.checkpoint import ADAPTER_FILES, Checkpoint, read_quantization, short_name
from vlmdemo.engine.checkpoints.registry import find_entry, list_entry_names
from vlmdemo.engine.checkpoints.revision import read_revision
from vlmdemo.engine.checkpoints.servers import ServerInfo, probe_server
from vlmdemo.families.catalog import FAMILIES, RELEASES, AutoBudget, Release, find_release
from vlmdemo.families.family import Family
from vlmdemo.families.files import SettingsFiles, list_weight_files
from vlmdemo.families.other import OTHER
from vlmdemo.families.other.hosted import EstimatedGeometry, find_token_rule
from vlmdemo.families.other.layout import UnknownGeometry

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# The address of a model's page on the hub, such as https://huggingface.co/owner/name/tree/main.
_HUB_PAGE = re.compile(
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/(?!(datasets|spaces|collections)/)(?P<id>{_HUB_ID.pattern})"
    r"(/(tree|blob|resolve)/(?P<revision>[^/?#]+))?([/?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_TRIAL_IMAGE_SIZE = (640, 480)

# Models on servers for which we found no rules on how they cut up a picture. The hub is asked about each only once.
_entries_without_layout: set[ModelEntry] = set()

_allowed_network_folders: set[str] | None = None  # None allows any, for a process that only its own user talks to.


def limit_network_folders(settings: Settings) -> None:
    """Make `resolve` refuse every network path that these settings do not name.

    A process that serves the page calls this, since names then come from visitors, saved files and other servers.
    """
    global _allowed_network_folders
    _allowed_network_folders = set(settings.models)
    for entry in settings.entries:
        _allowed_network_folders |= {entry.id, entry.adapter or entry.id, entry.like or entry.id}


def resolve(model_id: str) -> Checkpoint:
    """Return the checkpoint that a name stands for now, or raise a UserError.

    The hub is asked only about an id that is neither in the catalog nor in the cache, and then for a few kB. A
    model's server may be asked which API it speaks: see `probe_server`.
    """
    name = parse_model_id(model_id)
    entry = find_entry(name)
    checkpoint = _resolve_entry(entry) if entry else _resolve_folder_or_hub_id(name, revision=None)
    return replace(
        checkpoint,
        revision=read_revision(checkpoint),
        has_weights=_has_weights(checkpoint),
        has_tokenizer=_has_tokenizer(checkpoint),
    )


def resolve_if_known(model_id: str) -> Checkpoint | None:
    """Resolve a model that has an entry, or is in the catalog or on disk. Return None otherwise, or if that fails."""
    with suppress(UserError):
        is_known = find_entry(model_id) or find_release(model_id) or is_folder(model_id)
        if is_known or hub.find_snapshot_with_settings(hub.Repo(model_id)):
            return resolve(model_id)
    return None


def needs_hub(model_id: str) -> bool:
    """Return whether `resolve` would have to ask the hub about this model."""
    name = parse_model_id(model_id)
    entry = find_entry(name)
    if entry in _entries_without_layout or (entry and _find_estimated_geometry(entry)):
        return False
    repo = hub.Repo(entry.id, entry.revision) if entry else hub.Repo(name)
    if entry and entry.server and entry.like:
        repo = hub.Repo(entry.like)
    if is_folder(repo.id) or find_release(repo.id) or not _HUB_ID.fullmatch(repo.id):
        return False
    try:
        return hub.find_snapshot_with_settings(repo) is None
    except UserError:  # The hub's client refuses this id without asking.
        return False


def parse_model_id(text: str) -> str:
    """Return the model id in what the user typed, which is the id itself or the address of its page on the hub."""
    text = text.strip()
    page = _HUB_PAGE.fullmatch(text)
    if page is None:
        return text
    if page["revision"] not in (None, "main"):
        raise UserError(f"That address is of revision {page['revision']}. List the model with it in the settings.")
    return page["id"]


def _resolve_entry(entry: ModelEntry) -> Checkpoint:
    """Return the checkpoint of the entry's model, under the entry's name and with its server and adapter."""
    if entry.server:
        base = _resolve_served_model(entry)
        # Only a model of a known family is sent vLLM's extra arguments, so no other model's server is probed.
        server_info = probe_server(entry.server) if base.geometry.is_exact else ServerInfo("openai")
        context = server_info.context or base.geometry.context
        geometry = replace(base.geometry, server_api=server_info.api, context=context)
        entry = replace(entry, server=replace(entry.server, api=server_info.api))
    else:
        base = _resolve_folder_or_hub_id(entry.id, entry.revision)
        geometry = base.geometry
    if not (entry.server and entry.like):
        entry = replace(entry, id=base.id)  # The catalog may spell the id differently.
    return replace(base, id=entry.name, geometry=geometry, entry=entry, adapter_folder=_find_adapter_folder(entry))


def _resolve_served_model(entry: ModelEntry) -> Checkpoint:
    """Return the checkpoint of a server's model.

    A server may run anything under any name, so a name that cannot be resolved gives a generic checkpoint.
    """
    if geometry := _find_estimated_geometry(entry):
        return Checkpoint(id=entry.id, family=OTHER, geometry=geometry)
    if entry.like:
        try:
            return _resolve_folder_or_hub_id(entry.like, revision=None)
        except UserError as error:
            raise UserError(f"{entry.name} is said to be like {entry.like}, which cannot be read. {error}") from error
    if entry not in _entries_without_layout:
        with suppress(UserError):
            return _resolve_folder_or_hub_id(entry.id, entry.revision)
        _entries_without_layout.add(entry)
    return Checkpoint(id=entry.id, family=OTHER, geometry=UnknownGeometry())


def _find_estimated_geometry(entry: ModelEntry) -> EstimatedGeometry | None:
    """Return the geometry of a hosted model whose maker publishes a rule for its image tokens."""
    name = entry.like or entry.id
    rule = find_token_rule(name)
    if entry.server is None or rule is None or is_folder(name):
        return None
    return EstimatedGeometry(rule=rule, price_in=entry.server.price_in)


def _resolve_folder_or_hub_id(model_id: str, revision: str | None) -> Checkpoint:
    if not model_id:
        raise UserError("No model was named. Give a hub id such as owner/name, or a local folder.")
    if _is_forbidden_network_path(model_id):
        raise UserError(f"{model_id} is a network path. For the page, name it with --model or in the settings.")
    if is_folder(model_id):
        return _read_checkpoint(model_id, Path(model_id).expanduser().resolve(), is_local=True)
    if not _HUB_ID.fullmatch(model_id):
        hints = "".join(f" Did you mean {name}?" for name in _suggest_names(model_id))
        raise UserError(f"{model_id} is neither a folder here nor a hub id of the form owner/name.{hints}")

    release = find_release(model_id)
    if release:
        model_id = release.id
    repo = hub.Repo(model_id, revision)
    if snapshot := hub.find_snapshot_with_settings(repo):
        return _read_checkpoint(model_id, snapshot, release)
    if release:
        return Checkpoint.from_release(release)
    return _read_checkpoint(model_id, hub.fetch_settings(repo))


def _suggest_names(mistyped_name: str) -> list[str]:
    """Return the catalog's ids whose part after the slash is this name, or else the most similar entry's name."""
    release_ids = [release.id for release in RELEASES if short_name(release.id).lower() == mistyped_name.lower()]
    return release_ids or get_close_matches(mistyped_name, list_entry_names(), n=1, cutoff=0.8)


def _find_adapter_folder(entry: ModelEntry) -> Path | None:
    """Return the folder of the entry's adapter, or None if it has none or that is not downloaded."""
    adapter = entry.adapter
    if adapter is None:
        return None
    if is_folder(adapter):
        for name in ADAPTER_FILES:
            if not (Path(adapter) / name).exists():
                raise UserError(f"The adapter {adapter} has no {name}. Save it with peft's save_pretrained.")
        return Path(adapter)
    if not _HUB_ID.fullmatch(adapter):
        raise UserError(f"The adapter {adapter} is neither a folder here nor a hub id. Check the settings.")
    return hub.find_snapshot(hub.Repo(adapter, entry.adapter_revision), ADAPTER_FILES)


def _read_checkpoint(model_id: str, folder: Path, release: Release | None = None, is_local: bool = False) -> Checkpoint:
    """Build a checkpoint from the settings files in a folder."""
    files = SettingsFiles(folder)
    if not files.config:
        raise UserError(f"{model_id} has no config.json, so it is not a transformers checkpoint.")
    family = _find_family(model_id, files.config.get("model_type"))
    try:
        geometry = family.geometry.from_files(files)
        # With this trial, a setting of the wrong type fails here, where the message can name the model.
        if geometry.is_exact:
            geometry.lay_out_image(_TRIAL_IMAGE_SIZE, None)
        hidden_size = int(files.text.get("hidden_size") or files.config.get("hidden_size") or 0)
        quantization = read_quantization(files)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The processor settings of {model_id} cannot be used ({first_line(error)}). Copy its base model's."
        ) from error

    checkpoint = Checkpoint(
        id=model_id,
        family=family,
        geometry=geometry,
        model_type=files.config["model_type"],
        folder=folder,
        is_local=is_local,
        quantization=quantization,
    )
    if family is OTHER:
        return checkpoint
    auto_budget = release.auto if release else _borrow_auto_budget(family, hidden_size)
    return replace(checkpoint, release=release, auto_budget=auto_budget)


def _find_family(model_id: str, model_type: object) -> Family:
    """Return the family of a config's model type, or `OTHER` for any further type that transformers can run."""
    for family in FAMILIES:
        if model_type in family.model_types:
            return family

    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    if str(model_type) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise UserError(
            f"{model_id} is of model type {model_type!r}, which transformers does not know as a vision-language model, "
            "and a checkpoint's own code is never run. Look for a version that ends in -hf, or put it on a server."
        )
    return OTHER


def _borrow_auto_budget(family: Family, hidden_size: int) -> AutoBudget:
    """Return the automatic budget for a fine-tune: that of its family's release with the nearest hidden size."""
    releases = [release for release in RELEASES if release.family is family]
    nearest_release = min(releases, key=lambda release: abs(release.decoder.width - hidden_size))
    return nearest_release.auto


def _has_weights(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    if folder is None:
        return False
    if not all(path.exists() for path in list_weight_files(folder)):
        return False
    return checkpoint.is_local or hub.is_complete(checkpoint.repo, folder)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    if folder is None:
        return False
    # A whole model is taken to have its tokenizer, even if that is in other files than tokenizer.json.
    if not (folder / "tokenizer.json").exists() and not _has_weights(checkpoint):
        return False
    return checkpoint.is_local or hub.is_complete(checkpoint.repo, folder, weights=False)


def _is_forbidden_network_path(text: str) -> bool:
    if _allowed_network_folders is None:
        return False
    return is_network_path(text) and text not in _allowed_network_folders


def is_folder(text: str) -> bool:
    """Return whether the text names a folder that may be looked into."""
    if _is_forbidden_network_path(text):
        return False
    try:
        return Path(text).expanduser().is_dir()
    except (OSError, RuntimeError):  # The name is too long for the file system, or has an unknown ~user.
        return False
