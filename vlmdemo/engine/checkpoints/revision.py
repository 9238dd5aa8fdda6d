"""Which version of a model's files is on disk."""

from hashlib import sha256
from pathlib import Path

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints import hub
from vlmdemo.engine.checkpoints.checkpoint import Checkpoint


class CheckpointChanged(UserError):
    """The files are no longer those of the checkpoint's revision, so the model must be resolved again."""


def read_revision(checkpoint: Checkpoint) -> str | None:
    """Return the hub's commit, or a stamp of a local folder as it is now. An adapter's follows a plus.

    Batch results are stored with this text, so its form must not change.
    """
    if checkpoint.folder is None or checkpoint.server:
        return None
    base = _stamp_folder(checkpoint.folder) if checkpoint.is_local else checkpoint.folder.name
    adapter, folder = checkpoint.adapter, checkpoint.adapter_folder
    if adapter is None or folder is None:
        return base
    is_local = folder == Path(adapter.id)
    return f"{base}+{_stamp_folder(folder) if is_local else folder.name}"


def check_unchanged(checkpoint: Checkpoint) -> None:
    """Raise CheckpointChanged if the files were saved again after the checkpoint was resolved."""
    if read_revision(checkpoint) != checkpoint.revision:
        raise CheckpointChanged(
            f"The files of {checkpoint.id} changed while it was waiting or loading. Retry when they have been saved."
        )


def _stamp_folder(folder: Path) -> str:
    """Return a digest of the names, sizes and modification times of a folder's model files."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix in hub.WANTED and path.exists())
        stamp = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    except OSError as error:
        raise UserError(f"{folder} cannot be read ({first_line(error)}). Check that it is still there.") from error
    return "local-" + sha256(repr(stamp).encode()).hexdigest()[:12]
