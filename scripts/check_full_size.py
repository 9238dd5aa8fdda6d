"""Run random-weight checkpoints of the full released size from disk, and compare their memory with the selector's.

Usage: python scripts/check_full_size.py [ID...]    Molmo2-4B needs 24 GB of memory and 20 GB of temporary disk.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from vlmdemo.core.settings import load_settings
from vlmdemo.families.catalog import find_release

MODELS = ("Qwen/Qwen3-VL-2B-Instruct", "allenai/Molmo2-4B", "PerceptronAI/Isaac-0.2-1B")
PHOTO = str(Path(__file__).parents[1] / "assets" / "examples" / "chelsea.png")


def write_checkpoint(model_id: str, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    from vlmdemo.cli.bench import random_weights

    random_weights.write_checkpoint(model_id, folder, load_settings())
    release = find_release(model_id)
    if release and release.stored_bytes == 4:  # widened shard by shard, since the whole may not fit in memory twice
        for shard in folder.glob("*.safetensors"):
            tensors = {name: tensor.float() for name, tensor in load_file(shard).items()}
            shard.unlink()
            save_file(tensors, shard)


def vlmdemo(*arguments: str) -> Any:
    command = [sys.executable, "-m", "vlmdemo", *arguments, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def saved_bytes(model_id: str) -> int:
    """What a float32 model gives back after loading, where its language model's weights can stay in 16 bits."""
    from vlmdemo.engine.local.devices import find_device
    from vlmdemo.engine.local.linear import half

    release = find_release(model_id)
    if not (release and find_device(load_settings()).kind == "cpu" and half.is_available()):
        return 0
    decoder = release.decoder  # a tied head gets a copy of its own
    return 2 * (decoder.linear_parameters + decoder.vocab * decoder.width * (-1 if decoder.tied else 1))


def check(model_id: str) -> bool:
    offer, passed = vlmdemo("models", "--model", model_id), True
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_checkpoint, args=(model_id, Path(folder)))
        writer.start()
        writer.join()
        for flags, foreseen in (
            ((), offer["memory_bytes"] - saved_bytes(model_id)),
            (("--4bit",), offer["memory_4bit_bytes"]),
        ):
            answer = vlmdemo("ask", "Hi", PHOTO, "--model", folder, "--budget", "64", "--max-new-tokens", "4", *flags)
            error = foreseen / answer["weights_bytes"] - 1
            print(
                f"{model_id} {answer['precision']}: {len(answer['token_ids'])} tokens, selector {foreseen / 1e9:.2f} "
                f"GB, weights {answer['weights_bytes'] / 1e9:.2f} GB ({error:+.1%})",
                flush=True,
            )
            passed &= bool(answer["token_ids"]) and abs(error) <= 0.15
    return passed


if __name__ == "__main__":
    raise SystemExit(int(not all([check(model) for model in sys.argv[1:] or MODELS])))  # noqa: C419 (run them all)
