"""The same conversation through transformers alone: its processor, its frame sampler and `generate`."""

from functools import cache

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from vlmdemo.media import Clip


@cache
def processor_of(model):
    return AutoProcessor.from_pretrained(model, trust_remote_code=False)


def inputs_of(model, turns, system="", **processor_options):
    processor = processor_of(model)
    chat = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    images, videos, metadata = [], [], []
    for turn in turns:
        content = []
        for item in turn.parts:
            if isinstance(item, str):
                content.append({"type": "text", "text": item})
                continue
            content.append({"type": "video" if isinstance(item, Clip) else "image"})
            if not isinstance(item, Clip):
                images.append(Image.open(item.path).convert("RGB"))
                continue
            with av.open(item.path) as container:
                fps = float(container.streams.video[0].average_rate)
                frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
            facts = VideoMetadata(len(frames), fps, duration=len(frames) / fps)
            facts.frames_indices = list(processor.video_processor.sample_frames(facts))
            videos.append(frames[facts.frames_indices])
            metadata.append(facts)
        chat.append({"role": turn.role, "content": content})
    if images:
        processor_options["images"] = [images]
    if videos:
        processor_options |= {"videos": [videos], "video_metadata": metadata, "do_sample_frames": False}
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **processor_options)


def generate(model, inputs, max_new_tokens=8, **loading):
    """Greedy tokens, and the logits that chose them."""
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32, **loading)
    output = network.generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        use_cache=True,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits)
