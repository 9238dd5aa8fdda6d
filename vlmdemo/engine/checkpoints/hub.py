"""Access to the Hugging Face hub and its local cache. Each way that it can fail becomes a UserError with advice.

A snapshot is the cache's folder for one revision of a repository. A listing gives the size in bytes of each of a
repository's model files, by name. A model's settings files are its small JSON files, such as config.json. They have
nothing to do with vlmdemo's own settings file.
"""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints.timeouts import call_with_timeout
from vlmdemo.families.files import SETTINGS_FILES, TEMPLATE_FILES

_WEIGHTS_SUFFIX = ".safetensors"
# Only data files at a repository's top level are downloaded: no code, no pickles and no ONNX copies.
MODEL_FILE_SUFFIXES = (".json", ".jinja", ".txt", _WEIGHTS_SUFFIX)
CARD_FILE = "README.md"  # It is in no listing, since a model is complete without it.

LOOKUP_TIMEOUT_S = 5.0  # For each request about a model's settings or size, while the page waits.
LISTING_TIMEOUT_S = 25.0  # For the list of files to download, while the user sees progress and can stop.

_snapshots_with_settings: set[Path] = set()  # Those for which this process has fetched every settings file.


class Repo(NamedTuple):
    """A repository on the hub. With no revision, it means the main branch."""

    id: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.id} at revision {self.revision}" if self.revision else self.id


def find_snapshot(repo: Repo, file_names: Sequence[str]) -> Path | None:
    """Return the cached snapshot if it has all these files, or else None."""
    with _explain_errors(repo):
        first_file = huggingface_hub.try_to_load_from_cache(repo.id, file_names[0], revision=repo.revision)
    if not isinstance(first_file, str):
        return None
    snapshot = Path(first_file).parent
    return snapshot if _has_files(snapshot, file_names) else None


def find_snapshot_with_settings(repo: Repo) -> Path | None:
    """Return the cached snapshot if enough of it is there to read the model's settings, or else None."""
    snapshot = find_snapshot(repo, ["config.json"])
    if snapshot is None:
        return None
    if snapshot in _snapshots_with_settings or (snapshot / "preprocessor_config.json").exists():
        return snapshot
    # Some models have no preprocessor_config.json, and only the listing can tell whether a file is missing.
    listing = _read_cached_listing(repo)
    if not listing:
        return None
    settings_files = [name for name in SETTINGS_FILES if name in listing]
    return snapshot if _has_files(snapshot, settings_files) else None


def is_complete(repo: Repo, snapshot: Path, weights: bool = True) -> bool:
    """Return whether the snapshot has all the model's files. With `weights=False`, the weights may be missing."""
    # A download made by transformers itself leaves no listing, and only the files that it needed.
    file_names = list(_read_cached_listing(repo)) or ["tokenizer_config.json"]
    if not weights:
        file_names = [name for name in file_names if not _is_weights_file(name)]
    return _has_files(snapshot, file_names)


def fetch_settings(repo: Repo) -> Path:
    """Download a model's settings files, chat template and card, and return the snapshot that holds them."""
    from huggingface_hub.utils.tqdm import silent_tqdm

    listing = _fetch_listing(repo, LOOKUP_TIMEOUT_S)
    if "config.json" not in listing:
        raise UserError(f"{repo} has no config.json, so it is not a transformers checkpoint.")
    download = partial(huggingface_hub.hf_hub_download, repo.id, revision=repo.revision, tqdm_class=silent_tqdm)
    other_files = [name for name in (*SETTINGS_FILES, *TEMPLATE_FILES) if name in listing and name != "config.json"]
    with _explain_errors(repo):
        for name in other_files:
            call_with_timeout(partial(download, name), LOOKUP_TIMEOUT_S)
        # config.json comes last, so that a fetch that broke off does not leave a snapshot that looks complete.
        config_file = call_with_timeout(partial(download, "config.json"), LOOKUP_TIMEOUT_S)
    snapshot = Path(config_file).parent
    _snapshots_with_settings.add(snapshot)
    _fetch_card(repo, snapshot)
    return snapshot


def read_download_bytes(repo: Repo) -> int:
    """Return the size of all the model's files. The hub is asked only if the cache has no listing."""
    listing = _read_cached_listing(repo) or _fetch_listing(repo, LOOKUP_TIMEOUT_S)
    return sum(listing.values())


def fetch_missing_bytes_by_file(repo: Repo, snapshot: Path | None, weights: bool = True) -> dict[str, int]:
    """Return the bytes to download for each of the model's files, which is 0 for one that the snapshot has.

    With `weights=False`, the weights are left out. Otherwise a repository that has no safetensors is refused.
    """
    listing = _fetch_listing(repo, LISTING_TIMEOUT_S if weights else LOOKUP_TIMEOUT_S)
    if not weights:
        listing = {name: size for name, size in listing.items() if not _is_weights_file(name)}
    elif not any(_is_weights_file(name) for name in listing):
        raise UserError(f"{repo} has no safetensors weights, and other formats are not loaded. Convert it first.")
    missing_bytes = {}
    for name, size in listing.items():
        is_cached = snapshot is not None and (snapshot / name).exists()
        missing_bytes[name] = 0 if is_cached else size
    return missing_bytes


def check_online(repo: Repo) -> None:
    """Refuse a download while HF_HUB_OFFLINE is set."""
    if constants.HF_HUB_OFFLINE:
        raise UserError(_describe_error(repo, errors.OfflineModeIsEnabled()))


def check_disk_space(repo: Repo, needed_bytes: int) -> None:
    """Refuse a download that the cache has no room for."""
    with _explain_errors(repo):
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(cache).free
    if free_bytes < needed_bytes:
        shortage = f"{repo} needs {format_bytes(needed_bytes)} of disk and has {format_bytes(free_bytes)}."
        raise UserError(f"{shortage} {_advise_on_full_disk()}")


def download_files(repo: Repo, file_names: Sequence[str], report_done_bytes: Callable[[int], None]) -> None:
    """Download these files into the cache. It cannot be interrupted, so `transfer.py` runs it in a child process."""
    from tqdm import tqdm

    class ReportingBar(tqdm):
        """A progress bar that draws nothing, and reports its count if that is in bytes."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)
            self.is_counting_bytes = options.get("unit") == "B"
            self.done_bytes = 0

        def update(self, n: int = 1) -> None:
            if self.is_counting_bytes:
                self.done_bytes += n
                report_done_bytes(self.done_bytes)

    with _explain_errors(repo):
        snapshot = huggingface_hub.snapshot_download(
            repo.id, revision=repo.revision, allow_patterns=list(file_names), tqdm_class=ReportingBar
        )
    _fetch_card(repo, Path(snapshot))


def count_partial_bytes(repo: Repo) -> int:
    """Return the size of the files that any process is downloading for this repository."""
    total_bytes = 0
    for path in _find_partial_files(repo):
        with suppress(OSError):  # The file has just been completed.
            total_bytes += path.stat().st_size
    return total_bytes


def remove_partial_files(repo: Repo) -> None:
    """Delete the half-written files that a killed download left. The hub's client never resumes one."""
    from filelock import FileLock

    for path in _find_partial_files(repo):
        # Whoever is still writing a file holds the lock of its etag. Taking the lock then fails, and the file stays.
        repo_folder = path.parent.parent
        etag = path.name.partition(".")[0]
        lock_file = Path(constants.HF_HUB_CACHE) / ".locks" / repo_folder.name / f"{etag}.lock"
        with suppress(OSError), FileLock(lock_file, timeout=0):
            path.unlink()


def _fetch_card(repo: Repo, snapshot: Path) -> None:
    """Add the model's card to a snapshot, for its licence. It is no error if there is none to be had."""
    from huggingface_hub.utils.tqdm import silent_tqdm

    # Asking by the commit keeps the cache's branch on this snapshot, even if the hub's has moved on.
    download = partial(huggingface_hub.hf_hub_download, repo.id, revision=snapshot.name, tqdm_class=silent_tqdm)
    with suppress(UserError), _explain_errors(repo):
        call_with_timeout(partial(download, CARD_FILE), LOOKUP_TIMEOUT_S)


def _find_partial_files(repo: Repo) -> Iterator[Path]:
    from huggingface_hub.file_download import repo_folder_name

    repo_folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo.id, repo_type="model")
    return (repo_folder / "blobs").glob("*.incomplete")


def _has_files(folder: Path, file_names: Iterable[str]) -> bool:
    return all((folder / name).exists() for name in file_names)


def _is_weights_file(name: str) -> bool:
    return name.endswith(_WEIGHTS_SUFFIX)


def _make_listing(repo_tree: Iterable[Any]) -> dict[str, int]:
    top_level_files = [file for file in repo_tree if "/" not in file.path]
    return {file.path: file.size for file in top_level_files if file.path.endswith(MODEL_FILE_SUFFIXES)}


def _fetch_listing(repo: Repo, timeout_s: float) -> dict[str, int]:
    def fetch() -> dict[str, int]:
        return _make_listing(huggingface_hub.list_repo_tree(repo.id, revision=repo.revision))

    with _explain_errors(repo):
        return call_with_timeout(fetch, timeout_s)


def _read_cached_listing(repo: Repo) -> dict[str, int]:
    """Return the listing that an earlier download left in the cache, or an empty one."""
    try:
        return _make_listing(huggingface_hub.get_cached_repo_tree(repo.id, revision=repo.revision))
    except errors.CachedRepoTreeNotFoundError:
        return {}


@contextmanager
def _explain_errors(repo: Repo) -> Iterator[None]:
    """Turn any error in the block into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(_describe_error(repo, error)) from error


def _describe_error(repo: Repo, error: BaseException) -> str:
    """Return a message that says what went wrong with this repository, and what the user can do."""
    alternatives = "choose a model that is already downloaded, or name a local folder."
    if isinstance(error, errors.LocalEntryNotFoundError):  # The client wraps the real cause in this error.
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
            return f"{repo} is not downloaded, and downloads are off. Unset HF_HUB_OFFLINE, {alternatives}"
        case errors.HfHubHTTPError():
            return (
                f"The hub refused to serve {repo} (HTTP {error.response.status_code}). "
                f"Check the name, your token and any proxy, {alternatives}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk filled up while {repo} was downloading. {_advise_on_full_disk()}"
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"{repo} cannot be saved in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder you can write to."
    return (
        f"{repo} could not be downloaded ({first_line(error)}). "
        f"If this machine is offline, connect it and try again, {alternatives}"
    )


def _advise_on_full_disk() -> str:
    return f"Free some space in {constants.HF_HUB_CACHE}, set HF_HOME to a larger disk, or choose a smaller model."
