"""Build the command that serves a model with vLLM, so that it answers as it does on this machine.

The manual, the exported scripts and the tests against a real vLLM all take their command from here.
"""

import json

from vlmdemo.families.family import Family

# vLLM's default grammar allows any amount of whitespace, so a model can write line breaks until its answer is cut off.
# A request cannot change that.
_COMPACT_JSON = {"backend": "xgrammar", "disable_any_whitespace": True}

# The flags that every model is served with.
COMMON_FLAGS = (
    "--trust-request-mm-kwargs",  # Without this, vLLM refuses a budget and a video's clock.
    "--interleave-mm-strings",  # This keeps each still beside its time.
    "--enable-prompt-tokens-details",  # This reports the tokens that were reused.
    "--structured-outputs-config",
    json.dumps(_COMPACT_JSON, separators=(",", ":")),
)


def build_serve_command(
    model_id: str,
    family: Family,
    context: int,
    *,
    revision: str | None = None,
    thinks: bool = False,
    pruning: float = 0.0,
) -> list[str]:
    """Return the arguments of the `vllm serve` command for a model. `shlex.join` makes a shell's line of them.

    `model_id` is a hub id or a folder, and `context` the most tokens that a prompt and its answer may take together.
    `thinks` says that the model's chat template opens a reasoning block. `pruning` is the share of a video's tokens to
    drop, which vLLM takes only when it starts.
    """
    command = ["vllm", "serve", model_id, *COMMON_FLAGS, "--max-model-len", str(context)]
    if revision:
        command += ["--revision", revision]
    if family.has_two_way_media:
        # On a GPU, vLLM must prefill such an input in one step, and refuses to start if the longest would not fit.
        command += ["--max-num-batched-tokens", str(context)]
    if thinks and family.vllm_reasoning_parser:
        # Without a parser, vLLM would force the fields' grammar on the reasoning too.
        command += ["--reasoning-parser", family.vllm_reasoning_parser]
    if pruning and family.geometry.can_prune:
        # vLLM 0.32 gives a pruned video another answer when it reuses the prompt's cache.
        command += ["--video-pruning-rate", str(pruning), "--no-enable-prefix-caching"]
    return [*command, *family.vllm_flags]
