"""An answer from a model of no family: its own processor, and transformers' `generate` taken a token at a time."""

from collections.abc import Generator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any, cast

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from vlmdemo.core.errors import Unable, first_line
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import ReportProgress, run_in_thread
from vlmdemo.engine.job import Job, check_length
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.generation import answer_from
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.sampling import Choice, Sampler, choose_tokens
from vlmdemo.engine.local.steps import Steps
from vlmdemo.families.other.prompt import ProcessorPrompter
from vlmdemo.families.prompt import Prompt, build_messages

# Not the checkpoint's own defaults: sampling is the sampler's, and no cache may be kept on a model that is shared.
_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "cache_implementation": "dynamic"}


class _Stop(BaseException):
    pass


def preprocess(job: Job, model: LoadedModel, report: ReportProgress) -> tuple[Prompt, Any]:
    """With `generate`'s inputs."""
    network, pictures = model.network, list[Image.Image]()
    for visual in job.visuals:
        for group in range(visual.layout.group_count):
            report(Progress(f"Preparing {visual.media.name}"))  # each report is a chance to stop
            pictures += network.pixels.render_pictures(visual, group)
    turns, system = job.checkpoint.family.grounding.phrase_tasks(job.request.turns, job.request.options.system)
    prompter = cast(ProcessorPrompter, network.prompter)
    try:
        inputs = prompter.build_inputs(build_messages(turns, job.visuals, system), pictures)
    except (ValueError, TemplateError) as error:  # how a processor and a template refuse; a batch scores these
        cause = error.__cause__ or error.__context__
        if cause and is_out_of_memory(cause):  # transformers reports any failure to build a tensor as a ValueError
            raise cause from None
        raise Unable(
            f"The processor of {job.checkpoint.id} refuses this conversation ({first_line(error)})."
        ) from error
    ids = inputs["input_ids"][0].tolist()
    prompter.slot_ids = {getattr(network.model.config, "image_token_id", -1)}
    slots = [at for at, token in enumerate(ids) if token in prompter.slot_ids]
    check_length(job.checkpoint, len(ids), len(slots))
    opened = prompter.tokenizer.decode(ids[-4:]).rstrip().endswith("<think>")
    return Prompt(ids, tuple(job.visuals), slots, opened), inputs


@torch.inference_mode()
def answer(job: Job, model: LoadedModel, inputs: Any, sampler: Sampler) -> Steps:
    """Its tokens have no times yet."""
    network, prefix = model.network, job.answer_prefix
    length = inputs["input_ids"].shape[1]
    yield Progress("Reading the prompt")
    inputs = inputs.to(network.model.device, network.model.dtype)
    most = min(len(prefix) + job.tokens_to_generate, network.geometry.context - length)
    with closing(_logits(network.model, inputs, most)) as steps:
        logits = next(steps)
        for token in prefix:
            logits = steps.send(token)
            yield Progress("Reading the answer so far")

        def advance(token: int) -> Generator[LoadedModel, None, Choice]:
            yield model  # others take their steps here
            return choose_tokens(steps.send(token), [sampler])[0]

        (first,) = choose_tokens(logits, [sampler])
        yield from answer_from(first, advance, network, sampler, job.tokens_to_generate, length + len(prefix))


def _logits(model: Any, inputs: Any, length: int) -> Generator[Tensor, int, None]:
    """Takes each token, and gives the next logits. `generate` has a thread, which runs only while the caller waits."""
    given, chosen = SimpleQueue[Tensor | None](), SimpleQueue[int | None]()

    def hand_over(_: Tensor, logits: Tensor) -> Tensor:
        # Qwen's models keep an offset of the conversation on themselves, and another may run in between.
        offset = getattr(model.base_model, "rope_deltas", None)
        given.put(logits)
        if (token := chosen.get()) is None:
            raise _Stop
        if offset is not None:
            model.base_model.rope_deltas = offset
        return torch.full_like(logits, -torch.inf).index_fill_(1, torch.tensor([token], device=logits.device), 0)

    def generate() -> None:
        try:
            with suppress(_Stop), torch.inference_mode():
                model.generate(**inputs, **_PLAIN, max_new_tokens=length + 1, logits_processor=[hand_over])
        finally:
            given.put(None)

    running = run_in_thread(generate, daemon=True)
    try:
        while (logits := given.get()) is not None:
            chosen.put((yield logits))
    finally:
        chosen.put(None)
        running.result()
    raise Unable("The model ended its answer in a way that its settings do not state. Retry.")
