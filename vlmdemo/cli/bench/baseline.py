"""The task as the usual demos do it: transformers' processor and `generate` on the whole conversation, each time."""

import time
from collections import defaultdict
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.generation import BaseStreamer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from vlmdemo.cli.bench.measures import FEWEST_TIMED, FOLLOW_UP, QUESTION, Case, Samples, Skipped, peak_gb
from vlmdemo.cli.bench.work import Timing, Work, speeds
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.sizes import add_working_room, estimate_weights_bytes
from vlmdemo.families.files import SettingsFiles


class _Stopwatch(BaseStreamer):
    def __init__(self) -> None:
        self.began, self.times = time.perf_counter(), list[float]()

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes first, as a batch
            self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass


def measure(case: Case) -> Samples | Skipped:
    try:
        return _measure(case)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Skipped("generate ran out of memory.")


def _measure(case: Case) -> Samples | Skipped:
    checkpoint, device = resolve(str(case.model)), find_device(case.settings)
    assert checkpoint.folder is not None
    if SettingsFiles(checkpoint.folder).config["model_type"] not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return Skipped(f"transformers cannot run {checkpoint.family.name}.")
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    placement = device.choose_placement(add_working_room(estimate_weights_bytes(checkpoint, device, False)))
    model = AutoModelForImageTextToText.from_pretrained(
        checkpoint.folder,
        dtype=device.dtype(checkpoint.family),
        trust_remote_code=False,
        use_kernels=False,
        **placement,
    )

    @torch.inference_mode()
    def ask(work: Work) -> Timing:
        stopwatch = _Stopwatch()
        chat: list[Any] = [
            {"role": "assistant" if at % 2 else "user", "content": [{"type": "text", "text": text}]}
            for at, text in enumerate(work.texts)
        ]
        if work.photo:
            chat[0]["content"].insert(0, {"type": "image", "image": Image.open(work.photo).convert("RGB")})
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device, model.dtype)
        how: dict[str, Any] = {"do_sample": False}
        if work.temperature:  # each try costs this side a whole prefill, so its answer is made long enough to time
            torch.manual_seed(work.seed)
            how = {"do_sample": True, "temperature": work.temperature, "top_k": 0, "top_p": 1.0}
            how["min_new_tokens"] = FEWEST_TIMED
        output = model.generate(**inputs, **how, max_new_tokens=work.tokens, use_cache=True, streamer=stopwatch)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        text = processor.tokenizer.decode(ids, skip_special_tokens=True).strip()
        return Timing(stopwatch.times[0], stopwatch.times[-1], len(ids), text, ids)

    ask(Work(("Hello.",), None) if device.kind == "cpu" else Work())
    samples: Samples = defaultdict(list)
    for _ in range(case.runs):
        first = ask(Work())
        second = ask(Work((QUESTION, first.text, FOLLOW_UP)))
        samples["token_ids"].append(first.ids)
        samples["first_token_cold"].append(first.first_s)
        samples["first_token_follow_up"].append(second.first_s)
        samples["decode"] += [first.tokens_per_s, second.tokens_per_s]
    samples["peak_memory"].append(peak_gb(device.gpus))
    return dict(samples | speeds(ask, case, repeats=1))
