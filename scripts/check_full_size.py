"""Check the model selector's memory estimates against random-weight checkpoints of the full released size.

Usage: python scripts/check_full_size.py [ID...]

Each checkpoint is written to disk and run from there. Molmo2-4B needs 24 GB of memory and 20 GB of temporary disk.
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

DEFAULT_MODELS = ("Qwen/Qwen3-VL-2B-Instruct", "allenai/Molmo2-4B", "PerceptronAI/Isaac-0.2-1B")
PHOTO = str(Path(__file__).parents[1] / "assets" / "examples" / "chelsea.png")
MAX_RELATIVE_ERROR = 0.15
FLOAT32_BYTES = 4
FLOAT16_BYTES = 2


def write_checkpoint(model_id: str, folder: Path) -> None:
    """Write the model with random weights, in the precision in which it was released."""
    from safetensors.torch import load_file, save_file

    from vlmdemo.cli.bench import random_weights

    random_weights.write_checkpoint(model_id, folder, load_settings())
    release = find_release(model_id)
    if release and release.bytes_per_parameter == FLOAT32_BYTES:
        # Convert one shard at a time, since the whole model may not fit in memory twice.
        for shard in folder.glob("*.safetensors"):
            tensors = {name: tensor.float() for name, tensor in load_file(shard).items()}
            shard.unlink()
            save_file(tensors, shard)


def run_vlmdemo(*arguments: str) -> Any:
    """Run a command that prints one line of JSON, and return that line, parsed."""
    command = [sys.executable, "-m", "vlmdemo", *arguments, "--json"]
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return json.loads(result.stdout)


def estimate_freed_bytes(model_id: str) -> int:
    """Return what a float32 model frees after loading, on a CPU that can keep its linear layers in float16."""
    from vlmdemo.engine.local.devices import find_device
    from vlmdemo.engine.local.linear import half

    release = find_release(model_id)
    if release is None or find_device(load_settings()).kind != "cpu" or not half.is_available():
        return 0
    decoder = release.decoder
    saving_per_parameter = FLOAT32_BYTES - FLOAT16_BYTES
    freed_bytes = saving_per_parameter * decoder.linear_parameters
    head_parameters = decoder.vocab * decoder.width
    if decoder.tied:  # A head that shared the embedding's weights gets a copy of its own, which costs memory.
        return freed_bytes - FLOAT16_BYTES * head_parameters
    return freed_bytes + saving_per_parameter * head_parameters


def check_estimate(model_id: str, folder: str, estimated_bytes: int, *flags: str) -> bool:
    """Run the checkpoint in the folder. Return whether it answered, with weights of about the estimated size."""
    answer = run_vlmdemo("ask", "Hi", PHOTO, "--model", folder, "--budget", "64", "--max-new-tokens", "4", *flags)
    token_count = len(answer["token_ids"])
    weights_bytes = answer["weights_bytes"]
    relative_error = estimated_bytes / weights_bytes - 1
    print(
        f"{model_id} {answer['precision']}: {token_count} tokens, selector {estimated_bytes / 1e9:.2f} GB, "
        f"weights {weights_bytes / 1e9:.2f} GB ({relative_error:+.1%})",
        flush=True,
    )
    return token_count > 0 and abs(relative_error) <= MAX_RELATIVE_ERROR


def check_model(model_id: str) -> bool:
    """Return whether the estimates hold, both at full precision and in 4-bit."""
    offer = run_vlmdemo("models", "--model", model_id)
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_checkpoint, args=(model_id, Path(folder)))
        writer.start()
        writer.join()
        full_precision_bytes = offer["memory_bytes"] - estimate_freed_bytes(model_id)
        full_precision_passed = check_estimate(model_id, folder, full_precision_bytes)
        four_bit_passed = check_estimate(model_id, folder, offer["memory_4bit_bytes"], "--4bit")
    return full_precision_passed and four_bit_passed


def main() -> int:
    model_ids = sys.argv[1:] or DEFAULT_MODELS
    results = [check_model(model_id) for model_id in model_ids]  # One failure does not stop the other checks.
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
