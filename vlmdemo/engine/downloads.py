"""Fetching what a checkpoint lacks, with progress."""

from collections.abc import Generator
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S, run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint, hub, resolve, short_name
from vlmdemo.engine.checkpoints.resolver import needs_hub
from vlmdemo.engine.checkpoints.transfer import transfer


def look_up_model(model_id: str) -> Generator[Progress, None, None]:
    """Ask the hub for all that `resolve` needs, with progress, so that the wait can be stopped."""
    if needs_hub(model_id):
        yield from run_with_progress(lambda report: resolve(model_id), Progress(f"Looking up {short_name(model_id)}"))


def download(checkpoint: Checkpoint, weights: bool = True) -> Generator[Progress, None, Checkpoint]:
    """Returns the checkpoint as it is afterwards. Closing the generator stops the download."""
    if checkpoint.adapter and checkpoint.adapter_folder is None:  # first, as it is small and may be misnamed
        yield from _fetch(checkpoint.adapter, None, True)
        if resolve(checkpoint.id).adapter_folder is None:
            raise UserError(f"{checkpoint.adapter} is not a peft adapter in safetensors. Check the settings.")
    if not (checkpoint.is_local or checkpoint.has_weights):
        yield from _fetch(checkpoint.repo, checkpoint.folder, weights)
    return resolve(checkpoint.id)


def _fetch(repo: hub.Repo, folder: Path | None, weights: bool) -> Generator[Progress, None, None]:
    message = f"Downloading {short_name(repo.id)}" if weights else f"Downloading the tokenizer of {short_name(repo.id)}"
    hub.check_online(repo)
    files = yield from run_with_progress(lambda report: hub.files_due(repo, folder, weights), Progress(message))
    with transfer(repo, files, weights) as running:
        while not running.wait(POLL_S):
            done, due = running.done, running.due
            yield Progress(f"{message}: {show_bytes(done)} of {show_bytes(due)}", done / max(due, 1))
