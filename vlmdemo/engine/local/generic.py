"""Answers with a model that belongs to none of the families, using its own processor and transformers' `generate`.

`generate` runs a whole answer in one call, while the device loop needs one token at a time, chosen by our sampler. So
`generate` gets a thread of its own, and a logits processor halts it at each token to trade the logits for our choice.
"""

from collections.abc import Generator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any, cast

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from vlmdemo.core.errors import ModelUnable, first_line
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import ReportProgress, run_in_thread
from vlmdemo.engine.job import Job, check_length
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.generation import generate_tokens
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.sampling import Choice, Sampler, choose_tokens
from vlmdemo.engine.local.steps import Steps
from vlmdemo.families.other.pixels import PlainPixels
from vlmdemo.families.other.prompt import ProcessorPrompter
from vlmdemo.families.prompt import Prompt, build_messages

# These override the checkpoint's own defaults. Sampling is left to our sampler, and a cache of another kind might be
# kept on the model, which other conversations share.
_GENERATE_OPTIONS = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "cache_implementation": "dynamic"}

_THINK_TAG_TOKENS = 4  # How many of a prompt's last tokens are searched for the tag that opens the reasoning.


class _StopGenerate(BaseException):
    """Raised inside `generate` to end it early."""


def preprocess(job: Job, model: LoadedModel, report: ReportProgress) -> tuple[Prompt, Any]:
    """Run the model's own processor on the conversation. Return the prompt, and the inputs for `generate`."""
    network = model.network
    pictures: list[Image.Image] = []
    for visual in job.visuals:
        for group in range(visual.layout.group_count):
            report(Progress(f"Preparing {visual.media.name}"))  # Each report is a chance to stop.
            pictures += cast(PlainPixels, network.pixels).render_sent_pictures(visual, group)

    prompter = cast(ProcessorPrompter, network.prompter)
    inputs = _build_inputs(job, prompter, pictures)
    ids = inputs["input_ids"][0].tolist()
    # Only the loaded model knows its image token. The prompter needs it too, to display the prompt.
    prompter.slot_ids = {getattr(network.model.config, "image_token_id", -1)}
    slots = [index for index, token in enumerate(ids) if token in prompter.slot_ids]
    check_length(job.checkpoint, len(ids), len(slots))

    ending = prompter.tokenizer.decode(ids[-_THINK_TAG_TOKENS:])
    reasoning_open = ending.rstrip().endswith("<think>")
    return Prompt(ids, tuple(job.visuals), slots, reasoning_open), inputs


def _build_inputs(job: Job, prompter: ProcessorPrompter, pictures: list[Image.Image]) -> Any:
    """Return the processor's tensors, or raise `ModelUnable`, which a batch run scores as a wrong answer."""
    turns, system = job.checkpoint.phrase_tasks(job.request.turns, job.request.options.system)
    options = job.checkpoint.geometry.build_processor_options([visual.layout for visual in job.visuals])
    try:
        return prompter.build_inputs(build_messages(turns, job.visuals, system), pictures, options)
    except (ValueError, TemplateError) as error:  # This is how a processor and a chat template refuse.
        # transformers reports any failure to build a tensor as a ValueError, even a lack of memory.
        cause = error.__cause__ or error.__context__
        if cause and is_out_of_memory(cause):
            raise cause from None
        raise ModelUnable(
            f"The processor of {job.checkpoint.id} refuses this conversation ({first_line(error)})."
        ) from error


@torch.inference_mode()
def answer(job: Job, model: LoadedModel, inputs: Any, sampler: Sampler) -> Steps:
    """Yield the steps and the tokens of an answer. The tokens' times are not filled in yet."""
    network = model.network
    prompt_tokens = inputs["input_ids"].shape[1]
    prefix_tokens = len(job.answer_prefix)
    max_answer_tokens = min(prefix_tokens + job.tokens_to_generate, network.geometry.context - prompt_tokens)

    yield Progress("Reading the prompt")
    inputs = inputs.to(network.model.device, network.model.dtype)
    with closing(_stream_logits(network.model, inputs, max_answer_tokens)) as logits_stream:
        logits = next(logits_stream)
        for token in job.answer_prefix:
            logits = logits_stream.send(token)
            yield Progress("Reading the answer so far")

        def feed_token(token: int) -> Generator[LoadedModel, None, Choice]:
            yield model  # This ends the step, so that other jobs can take theirs.
            next_logits = logits_stream.send(token)
            return choose_tokens(next_logits, [sampler])[0]

        first_choice = choose_tokens(logits, [sampler])[0]
        yield from generate_tokens(
            first_choice, feed_token, network, sampler, job.tokens_to_generate, prompt_tokens + prefix_tokens
        )


def _stream_logits(model: Any, inputs: Any, max_new_tokens: int) -> Generator[Tensor, int, None]:
    """Yield the logits after the prompt, [1, vocabulary], and then the logits after each token that is sent in.

    `generate` runs on another thread, but only while the caller waits for it, so the two never compute at once.
    """
    logits_queue = SimpleQueue[Tensor | None]()  # None says that `generate` has ended.
    token_queue = SimpleQueue[int | None]()  # None tells it to stop.

    def trade_logits_for_token(input_ids: Tensor, logits: Tensor) -> Tensor:
        """Hand the logits to the caller, and return logits that force `generate` to pick the caller's token."""
        # Qwen's models keep a conversation's position offset on the model, and another may run while this one waits.
        rope_deltas = getattr(model.base_model, "rope_deltas", None)
        logits_queue.put(logits)
        token = token_queue.get()
        if token is None:
            raise _StopGenerate
        if rope_deltas is not None:
            model.base_model.rope_deltas = rope_deltas
        forced_logits = torch.full_like(logits, -torch.inf)
        return forced_logits.index_fill_(1, torch.tensor([token], device=logits.device), 0)

    def generate() -> None:
        try:
            with suppress(_StopGenerate), torch.inference_mode():
                model.generate(
                    **inputs,
                    **_GENERATE_OPTIONS,
                    max_new_tokens=max_new_tokens + 1,  # One to spare, so that the caller stops first.
                    logits_processor=[trade_logits_for_token],
                )
        finally:
            logits_queue.put(None)

    generation = run_in_thread(generate, daemon=True)
    try:
        while (logits := logits_queue.get()) is not None:
            token = yield logits
            token_queue.put(token)
    finally:
        token_queue.put(None)
        generation.result()  # This waits for the thread, and raises its error.
    # `generate` returned before the caller stopped, so it has a rule for stopping that our stop tokens do not cover.
    raise ModelUnable("The model ended its answer in a way that its settings do not state. Retry.")
