from collections.abc import Sequence
from itertools import groupby

import torch

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, Part, Prompter
from vlmdemo.families.request import Turn


class Molmo2Prompter(Prompter):
    placeholders = ("<|image|>", "<|video|>")
    slot_tokens = ("<im_patch>",)
    stop_tokens = ("<|im_end|>",)
    markers = ("<im_start>", "<im_end>", "<im_col>", "<im_low>", "<low_res_im_start>", "<frame_start>", "<frame_end>")

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        turns = _with_frame_times(turns, visuals)
        messages = []
        # The template has no system role and demands that roles alternate, so neighbouring turns are joined.
        for is_answer, run in groupby(
            super().build_messages(turns, visuals, system), lambda each: each.role == "assistant"
        ):
            parts = [part for message in run for part in message.parts]
            text = "\n\n".join(part for part in parts if isinstance(part, str))
            media = [part for part in parts if isinstance(part, Layout)]
            messages.append(Message("assistant" if is_answer else "user", (*media, text)))
        return messages

    def parts(self, layout: Layout) -> list[Part]:
        return [layout] * (layout.group_count if layout.stills else 1)

    def render(self, messages: list[Message]) -> str:
        # The processor adds BOS, unless the template already has.
        bos = self.tokenizer.bos_token or self.tokenizer.eos_token
        return bos + super().render(messages).removeprefix(bos)

    def expand(self, layout: Layout) -> str:
        shape = [length for grid in layout.grids for length in (grid.rows, grid.columns)]
        if layout.is_video:
            return self.processor.get_video_string(torch.tensor([layout.group_count, *shape]), layout.times)
        return self.processor.replace_image_token({"image_grids": [shape]}, 0)

    def bidirectional_prefix(self, ids: list[int]) -> int:
        media = set(self.processor.image_token_ids)
        return max((at + 1 for at, token in enumerate(ids) if token in media), default=0)


def _with_frame_times(turns: Sequence[Turn], visuals: Sequence[Visual]) -> list[Turn]:
    """The template moves all images to the front and numbers them, so the text must refer to them by number."""
    remaining, number, timed = iter(visuals), 0, []
    for turn in turns:
        lines = []
        is_interleaved = len(turn.leading_media) < len(turn.media)
        for part in turn.parts:
            if isinstance(part, str):
                lines.append(part)
                continue
            layout = next(remaining).layout
            if layout.stills:
                times = (f"image {number + at} at {time:.1f} s" for at, time in enumerate(layout.times, 1))
                lines.append(f"Frames of one video: {', '.join(times)}.")
            elif is_interleaved and len(visuals) > 1:
                lines.append(f"Image {number + 1}")
            number += layout.group_count
        timed.append(turn.with_text("\n".join(lines)))
    return timed


PROMPTER = Molmo2Prompter
