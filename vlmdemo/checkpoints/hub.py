"""The Hugging Face hub and its cache, with each way it can fail put in the user's terms."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from vlmdemo.errors import UserError, first_line
from vlmdemo.families.files import SETTINGS_FILES
from vlmdemo.units import show_bytes

# Top-level data only: no code, no pickles, no ONNX copies.
WANTED = (".json", ".jinja", ".txt", ".safetensors")


def cached_settings(model_id: str) -> Path | None:
    """The cached snapshot, if enough of it is there to tell the model's own settings."""
    with _explained(model_id):
        config = huggingface_hub.try_to_load_from_cache(model_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if (folder / "preprocessor_config.json").exists():
        return folder
    listed = _cached_listing(model_id)
    return folder if listed and all((folder / name).exists() for name in SETTINGS_FILES if name in listed) else None


def is_complete(model_id: str, folder: Path) -> bool:
    # A download made by transformers itself leaves no listing, and only the files that it needed.
    names = _cached_listing(model_id) or ["tokenizer_config.json"]
    return all((folder / name).exists() for name in names)


def fetch_settings(model_id: str) -> Path:
    from huggingface_hub.utils.tqdm import silent_tqdm

    listed = _listing(model_id)
    if "config.json" not in listed:
        raise UserError(f"{model_id} has no config.json, so it is not a transformers checkpoint.")
    with _explained(model_id):
        paths = [
            huggingface_hub.hf_hub_download(model_id, name, tqdm_class=silent_tqdm)
            for name in SETTINGS_FILES
            if name in listed
        ]
    return Path(paths[0]).parent


def download_bytes(model_id: str) -> int:
    return sum((_cached_listing(model_id) or _listing(model_id)).values())


def download(model_id: str, folder: Path | None, report: Callable[[int, int], None]) -> None:
    """Fetch what `folder`, the cached snapshot, lacks. `report` gets bytes done and due, and may raise to give up."""
    from tqdm import tqdm

    listed = _listing(model_id)
    if not any(name.endswith(".safetensors") for name in listed):
        raise UserError(f"{model_id} has no safetensors weights, and other formats are not loaded. Convert it first.")
    due = sum(size for name, size in listed.items() if not (folder and (folder / name).exists()))

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self.counts_bytes, self.done = options.get("unit") == "B", 0

        def update(self, n: int = 1) -> None:
            if self.counts_bytes:
                self.done += n
                report(min(self.done, due), due)

    with _explained(model_id):
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(cache).free) < due:
            raise UserError(f"{model_id} needs {show_bytes(due)} of disk and has {show_bytes(free)}. {_more_disk()}")
        report(0, due)
        huggingface_hub.snapshot_download(model_id, allow_patterns=list(listed), tqdm_class=Bar)


def _wanted(files: Any) -> dict[str, int]:
    return {file.path: file.size for file in files if "/" not in file.path and file.path.endswith(WANTED)}


def _listing(model_id: str) -> dict[str, int]:
    with _explained(model_id):
        return _wanted(huggingface_hub.list_repo_tree(model_id))


def _cached_listing(model_id: str) -> dict[str, int]:
    try:
        return _wanted(huggingface_hub.get_cached_repo_tree(model_id))
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _more_disk() -> str:
    return f"Free some space in {constants.HF_HUB_CACHE}, set HF_HOME to a larger disk, or choose a smaller model."


@contextmanager
def _explained(model_id: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explain(model_id, error)) from error


def _explain(model_id: str, error: BaseException) -> str:
    instead = "choose a model that is already downloaded, or name a local folder."
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.HFValidationError():
            return f"{model_id} is neither a folder here nor a valid hub id."
        case errors.GatedRepoError():
            return (
                f"{model_id} is gated. Accept its terms at https://huggingface.co/{model_id}, "
                "then sign in with `hf auth login` or set HF_TOKEN."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{model_id} is not on the hub, and is not a folder here. Check the spelling; "
                "for a private model, sign in with `hf auth login` or set HF_TOKEN."
            )
        case errors.OfflineModeIsEnabled():
            return f"{model_id} is not downloaded and HF_HUB_OFFLINE is set. Unset it, {instead}"
        case errors.HfHubHTTPError():
            return (
                f"The hub refused to serve {model_id} (HTTP {error.response.status_code}). "
                f"Check the name, your token and any proxy, {instead}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk filled up while {model_id} was downloading. {_more_disk()}"
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"{model_id} cannot be saved in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder you can write to."
    return (
        f"{model_id} could not be downloaded ({first_line(error)}). "
        f"If this machine is offline, connect it and try again, {instead}"
    )
