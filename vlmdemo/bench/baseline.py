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

from vlmdemo.bench.measures import FOLLOW_UP, NEW_TOKENS, PHOTO, QUESTION, Case, Samples, Skipped, peak_gb
from vlmdemo.checkpoints import resolve
from vlmdemo.engine.local.device_errors import is_out_of_memory
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.sizes import foreseen_bytes, with_working_room
from vlmdemo.families.files import SettingsFiles

_FEWEST_TIMED = 16  # tokens in an answer, for its speed to count


class _Stopwatch(BaseStreamer):
    def __init__(self) -> None:
        self.began, self.times = time.perf_counter(), list[float]()

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes first, as a batch
            self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass

    @property
    def tokens_per_s(self) -> float | None:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0]) if len(self.times) >= _FEWEST_TIMED else None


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
    placement = device.placement(with_working_room(foreseen_bytes(checkpoint, device, False)))
    model = AutoModelForImageTextToText.from_pretrained(
        checkpoint.folder,
        dtype=device.dtype(checkpoint.family),
        trust_remote_code=False,
        use_kernels=False,
        **placement,
    )

    @torch.inference_mode()
    def ask(*texts: str, photo: bool = True) -> tuple[list[int], _Stopwatch]:
        stopwatch = _Stopwatch()
        chat: list[Any] = [
            {"role": "assistant" if at % 2 else "user", "content": [{"type": "text", "text": text}]}
            for at, text in enumerate(texts)
        ]
        if photo:
            chat[0]["content"].insert(0, {"type": "image", "image": Image.open(PHOTO).convert("RGB")})
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device, model.dtype)
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True, streamer=stopwatch)
        return ids[0, inputs["input_ids"].shape[1] :].tolist(), stopwatch

    ask("Hello.", photo=device.kind != "cpu")
    samples: Samples = defaultdict(list)
    for _ in range(case.runs):
        ids, first = ask(QUESTION)
        _, second = ask(QUESTION, processor.tokenizer.decode(ids, skip_special_tokens=True).strip(), FOLLOW_UP)
        samples["token_ids"].append(ids)
        samples["first_token_cold"].append(first.times[0])
        samples["first_token_follow_up"].append(second.times[0])
        samples["decode"] += [first.tokens_per_s, second.tokens_per_s]
    return dict(samples, peak_memory=[peak_gb(device.gpus)])
