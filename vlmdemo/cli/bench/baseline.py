"""The benchmark's baseline: transformers' processor and `generate` on the whole conversation, as most demos do it."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.generation import BaseStreamer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from vlmdemo.cli.bench.measures import Case, Samples, Skipped, measure_peak_gb
from vlmdemo.cli.bench.work import (
    FOLLOW_UP,
    GREETING,
    MIN_TIMED_TOKENS,
    QUESTION,
    Timing,
    Work,
    measure_sampled_and_long,
)
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.devices import Device, find_device
from vlmdemo.engine.local.sizes import add_working_room, estimate_weights_bytes
from vlmdemo.families.files import SettingsFiles


class _Stopwatch(BaseStreamer):
    """A streamer for `generate` that notes when each token comes."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self.token_times: list[float] = []

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # The prompt is put first, with two dimensions.
            self.token_times.append(time.perf_counter() - self._began)

    def end(self) -> None:
        pass


def measure(case: Case) -> Samples | Skipped:
    """Return the baseline's samples, or why it cannot run this model here."""
    checkpoint = resolve(str(case.model))
    assert checkpoint.folder is not None
    model_config = SettingsFiles(checkpoint.folder).config
    if model_config["model_type"] not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return Skipped(f"transformers cannot run {checkpoint.family.name}.")
    try:
        return _take_samples(case, checkpoint)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Skipped("generate ran out of memory.")


def _take_samples(case: Case, checkpoint: Checkpoint) -> Samples:
    device = find_device(case.settings)
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    ask = partial(_ask, _load_model(checkpoint, device), processor)

    ask(GREETING if device.kind == "cpu" else Work())  # The same warm-up as on vlmdemo's side.
    samples: Samples = defaultdict(list)
    for _ in range(case.runs):
        first = ask(Work())
        follow_up = ask(Work((QUESTION, first.text, FOLLOW_UP)))
        samples["token_ids"].append(first.ids)
        samples["first_token_cold"].append(first.first_s)
        samples["first_token_follow_up"].append(follow_up.first_s)
        samples["decode"] += [first.tokens_per_s, follow_up.tokens_per_s]
    samples["peak_memory"].append(measure_peak_gb(device.gpus))
    return dict(samples | measure_sampled_and_long(ask, case, repeats=1))


def _load_model(checkpoint: Checkpoint, device: Device) -> Any:
    """Load the model in the dtype and on the device that vlmdemo would choose."""
    needed_bytes = add_working_room(estimate_weights_bytes(checkpoint, device, four_bit=False))
    return AutoModelForImageTextToText.from_pretrained(
        checkpoint.folder,
        dtype=device.dtype(checkpoint.family),
        trust_remote_code=False,
        use_kernels=False,
        **device.choose_placement(needed_bytes),
    )


@torch.inference_mode()
def _ask(model: Any, processor: Any, work: Work) -> Timing:
    """Answer with `generate`, and return the answer with its times, which include the preprocessing."""
    stopwatch = _Stopwatch()
    chat: list[Any] = [
        {"role": role, "content": [{"type": "text", "text": text}]} for role, text in work.list_messages()
    ]
    if work.photo:
        chat[0]["content"].insert(0, {"type": "image", "image": Image.open(work.photo).convert("RGB")})
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device, model.dtype)

    sampling: dict[str, Any] = {"do_sample": False}
    if work.temperature:
        torch.manual_seed(work.seed)
        sampling = {"do_sample": True, "temperature": work.temperature, "top_k": 0, "top_p": 1.0}
        # Each try costs this side a whole prefill, so its answer is made long enough to time.
        sampling["min_new_tokens"] = MIN_TIMED_TOKENS
    output = model.generate(**inputs, **sampling, max_new_tokens=work.max_tokens, use_cache=True, streamer=stopwatch)

    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    text = processor.tokenizer.decode(ids, skip_special_tokens=True).strip()
    return Timing(stopwatch.token_times[0], stopwatch.token_times[-1], len(ids), text, ids)
