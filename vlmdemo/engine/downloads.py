"""Downloads what a checkpoint lacks, as generators that yield progress and stop the download when closed."""

from collections.abc import Generator
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S, run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint, hub, resolve, short_name
from vlmdemo.engine.checkpoints.resolver import needs_hub
from vlmdemo.engine.checkpoints.transfer import share_transfer


def look_up_model(model_id: str) -> Generator[Progress, None, None]:
    """Fetch from the hub all that `resolve` needs for this model, in a way that the user can stop."""
    if needs_hub(model_id):
        progress = Progress(f"Looking up {short_name(model_id)}")
        yield from run_with_progress(lambda _report: resolve(model_id), progress)


def download(checkpoint: Checkpoint, weights: bool = True) -> Generator[Progress, None, Checkpoint]:
    """Download the checkpoint's missing files, and return it resolved again.

    With `weights=False`, the model's weights are left out. An adapter is always downloaded whole.
    """
    # The adapter comes first, since it is small and its name may be wrong.
    if checkpoint.adapter and checkpoint.adapter_folder is None:
        yield from _download_repo(checkpoint.adapter, snapshot=None, weights=True)
        if resolve(checkpoint.id).adapter_folder is None:
            raise UserError(f"{checkpoint.adapter} is not a peft adapter in safetensors. Check the settings.")
    if not (checkpoint.is_local or checkpoint.has_weights):
        yield from _download_repo(checkpoint.repo, checkpoint.folder, weights)
    return resolve(checkpoint.id)


def _download_repo(repo: hub.Repo, snapshot: Path | None, weights: bool) -> Generator[Progress, None, None]:
    """Download the files that `snapshot`, the repository's folder in the cache, does not have yet."""
    name = short_name(repo.id)
    message = f"Downloading {name}" if weights else f"Downloading the tokenizer of {name}"
    hub.check_online(repo)
    missing_bytes = yield from run_with_progress(
        lambda _report: hub.fetch_missing_bytes_by_file(repo, snapshot, weights), Progress(message)
    )
    with share_transfer(repo, missing_bytes, weights) as transfer:
        while not transfer.wait(POLL_S):
            done_bytes = transfer.done_bytes
            fraction = done_bytes / max(transfer.total_bytes, 1)
            yield Progress(message, fraction, f"{format_bytes(done_bytes)} of {format_bytes(transfer.total_bytes)}")
