"""The Hugging Face hub and its cache, with each way it can fail put in the user's terms."""

import errno
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.checkpoints.timeouts import call_with_timeout
from vlmdemo.families.files import SETTINGS_FILES, TEMPLATE_FILES

# Top-level data only: no code, no pickles, no ONNX copies.
_WEIGHTS = ".safetensors"
WANTED = (".json", ".jinja", ".txt", _WEIGHTS)

LOOKUP_TIMEOUT_S = 5.0  # for each request about a model's settings or size, while the page waits
LISTING_TIMEOUT_S = 25.0  # for the list of files to download, while the user sees progress and can stop

_fetched_settings: set[Path] = set()  # snapshots for which this process has fetched every settings file


class Repo(NamedTuple):
    id: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.id} at revision {self.revision}" if self.revision else self.id


def cached_folder(repo: Repo, names: Sequence[str]) -> Path | None:
    """The cached snapshot, if it has these files."""
    with _explained(repo):
        first = huggingface_hub.try_to_load_from_cache(repo.id, names[0], revision=repo.revision)
    folder = Path(first).parent if isinstance(first, str) else None
    return folder if folder and all((folder / name).exists() for name in names) else None


def cached_settings(repo: Repo) -> Path | None:
    """The cached snapshot, if enough of it is there to tell the model's own settings."""
    folder = cached_folder(repo, ["config.json"])
    if folder is None or folder in _fetched_settings or (folder / "preprocessor_config.json").exists():
        return folder
    listed = _cached_listing(repo)
    return folder if listed and all((folder / name).exists() for name in SETTINGS_FILES if name in listed) else None


def is_complete(repo: Repo, folder: Path, weights: bool = True) -> bool:
    # A download made by transformers itself leaves no listing, and only the files that it needed.
    names = _cached_listing(repo) or ["tokenizer_config.json"]
    return all((folder / name).exists() for name in names if weights or not name.endswith(_WEIGHTS))


def fetch_settings(repo: Repo) -> Path:
    """Download a model's settings files and chat template, and return the snapshot that holds them."""
    from huggingface_hub.utils.tqdm import silent_tqdm

    listed = _listing(repo, LOOKUP_TIMEOUT_S)
    if "config.json" not in listed:
        raise UserError(f"{repo} has no config.json, so it is not a transformers checkpoint.")
    download = partial(huggingface_hub.hf_hub_download, repo.id, revision=repo.revision, tqdm_class=silent_tqdm)
    others = [name for name in (*SETTINGS_FILES, *TEMPLATE_FILES) if name in listed and name != "config.json"]
    # config.json comes last, so that a fetch that broke off does not leave a snapshot that looks complete.
    with _explained(repo):
        for name in (*others, "config.json"):
            path = call_with_timeout(partial(download, name), LOOKUP_TIMEOUT_S)
    folder = Path(path).parent
    _fetched_settings.add(folder)
    return folder


def read_download_bytes(repo: Repo) -> int:
    return sum((_cached_listing(repo) or _listing(repo, LOOKUP_TIMEOUT_S)).values())


def files_due(repo: Repo, folder: Path | None, weights: bool = True) -> dict[str, int]:
    """What `folder`, the cached snapshot, lacks, as the bytes due for each file. It refuses what cannot be had."""
    listed = _listing(repo, LISTING_TIMEOUT_S)
    wanted = {name: size for name, size in listed.items() if weights or not name.endswith(_WEIGHTS)}
    if weights and not any(name.endswith(_WEIGHTS) for name in wanted):
        raise UserError(f"{repo} has no safetensors weights, and other formats are not loaded. Convert it first.")
    return {name: 0 if folder and (folder / name).exists() else size for name, size in wanted.items()}


def check_online(repo: Repo) -> None:
    """Refuse a download while HF_HUB_OFFLINE is set."""
    if constants.HF_HUB_OFFLINE:
        raise UserError(_explain(repo, errors.OfflineModeIsEnabled()))


def check_disk(repo: Repo, needed: int) -> None:
    """Refuse a download of `needed` bytes that the cache has no room for."""
    with _explained(repo):
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(cache).free
    if free < needed:
        raise UserError(f"{repo} needs {show_bytes(needed)} of disk and has {show_bytes(free)}. {_more_disk()}")


def fetch(repo: Repo, names: Sequence[str], report: Callable[[int], None]) -> None:
    """`report` gets the bytes done. Nothing interrupts this: `transfer.py` runs it in a process that can be killed."""
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self.counts_bytes, self.done = options.get("unit") == "B", 0

        def update(self, n: int = 1) -> None:
            if self.counts_bytes:
                self.done += n
                report(self.done)

    with _explained(repo):
        huggingface_hub.snapshot_download(repo.id, revision=repo.revision, allow_patterns=list(names), tqdm_class=Bar)


def partial_bytes(repo: Repo) -> int:
    """Return the size of the files that any process is downloading for this repository."""
    total = 0
    for path in _partial_files(repo):
        with suppress(OSError):  # it has just been completed
            total += path.stat().st_size
    return total


def remove_partial_files(repo: Repo) -> None:
    """Those that a killed download left. The hub's client never takes one up again."""
    from filelock import FileLock

    for path in _partial_files(repo):
        # Whoever is writing a file holds the lock of its etag.
        locks = Path(constants.HF_HUB_CACHE) / ".locks" / path.parents[1].name
        with suppress(OSError), FileLock(locks / f"{path.name.partition('.')[0]}.lock", timeout=0):
            path.unlink()


def _partial_files(repo: Repo) -> Iterator[Path]:
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo.id, repo_type="model")
    return (folder / "blobs").glob("*.incomplete")


def _wanted(files: Any) -> dict[str, int]:
    return {file.path: file.size for file in files if "/" not in file.path and file.path.endswith(WANTED)}


def _listing(repo: Repo, timeout_s: float) -> dict[str, int]:
    def list_files() -> dict[str, int]:
        return _wanted(huggingface_hub.list_repo_tree(repo.id, revision=repo.revision))

    with _explained(repo):
        return call_with_timeout(list_files, timeout_s)


def _cached_listing(repo: Repo) -> dict[str, int]:
    try:
        return _wanted(huggingface_hub.get_cached_repo_tree(repo.id, revision=repo.revision))
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _more_disk() -> str:
    return f"Free some space in {constants.HF_HUB_CACHE}, set HF_HOME to a larger disk, or choose a smaller model."


@contextmanager
def _explained(repo: Repo) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explain(repo, error)) from error


def _explain(repo: Repo, error: BaseException) -> str:
    instead = "choose a model that is already downloaded, or name a local folder."
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.HFValidationError():
            return f"{repo} is neither a folder here nor a valid hub id."
        case errors.GatedRepoError():
            return (
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo.id}, "
                "then sign in with `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{repo.id} has no revision {repo.revision}. Name a branch, a tag or a commit of it."
        case errors.RepositoryNotFoundError():
            return (
                f"{repo} is not on the hub, and is not a folder here. Check the spelling; "
                "for a private model, sign in with `hf auth login` or set HF_TOKEN."
            )
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not downloaded and HF_HUB_OFFLINE is set. Unset it, {instead}"
        case errors.HfHubHTTPError():
            return (
                f"The hub refused to serve {repo} (HTTP {error.response.status_code}). "
                f"Check the name, your token and any proxy, {instead}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk filled up while {repo} was downloading. {_more_disk()}"
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"{repo} cannot be saved in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder you can write to."
    return (
        f"{repo} could not be downloaded ({first_line(error)}). "
        f"If this machine is offline, connect it and try again, {instead}"
    )
