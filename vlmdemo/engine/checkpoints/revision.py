"""Tells which version of a model's files is on disk, and notices when that changes."""

from hashlib import sha256
from pathlib import Path

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints import hub
from vlmdemo.engine.checkpoints.checkpoint import Checkpoint


class CheckpointChanged(UserError):
    """The files are no longer those of the checkpoint's revision, so the model must be resolved again."""


def read_revision(checkpoint: Checkpoint) -> str | None:
    """Return the model's revision as it is now, followed by a plus sign and its adapter's if it has one.

    A revision is a commit on the hub, or a digest for a local folder. Batch results are stored with this text, so its
    form must not change.
    """
    if checkpoint.folder is None or checkpoint.server:
        return None
    model_revision = _read_folder_revision(checkpoint.folder, checkpoint.is_local)
    if checkpoint.adapter is None or checkpoint.adapter_folder is None:
        return model_revision
    is_adapter_local = checkpoint.adapter_folder == Path(checkpoint.adapter.id)
    adapter_revision = _read_folder_revision(checkpoint.adapter_folder, is_adapter_local)
    return f"{model_revision}+{adapter_revision}"


def check_unchanged(checkpoint: Checkpoint) -> None:
    """Raise CheckpointChanged if the files were saved again after the checkpoint was resolved."""
    if read_revision(checkpoint) != checkpoint.revision:
        raise CheckpointChanged(
            f"The files of {checkpoint.id} changed while it was waiting or loading. Retry when they have been saved."
        )


def _read_folder_revision(folder: Path, is_local: bool) -> str:
    """Return a snapshot's commit, or a digest of the names, sizes and modification times of a local folder's files."""
    if not is_local:
        return folder.name  # The hub's cache names each snapshot by its commit.
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix in hub.MODEL_FILE_SUFFIXES and path.exists())
        file_stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    except OSError as error:
        raise UserError(f"{folder} cannot be read ({first_line(error)}). Check that it is still there.") from error
    digest = sha256(repr(file_stamps).encode()).hexdigest()
    return f"local-{digest[:12]}"
