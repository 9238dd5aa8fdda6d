"""Molmo2's prompt.

Its chat template moves the media of all turns to the very front, and labels the images "Image 1", "Image 2" and so on
if there are several. So the text can only refer to an image by that number, and cannot stand beside it.
"""

from collections.abc import Sequence
from itertools import groupby

import torch

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, MessagePart, Prompter
from vlmdemo.families.request import Turn


class Molmo2Prompter(Prompter):
    placeholders = ("<|image|>", "<|video|>")
    slot_tokens = ("<im_patch>",)
    stop_tokens = ("<|im_end|>",)
    markers = ("<im_start>", "<im_end>", "<im_col>", "<im_low>", "<low_res_im_start>", "<frame_start>", "<frame_end>")

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        messages = super().build_messages(_refer_to_images_by_number(turns, visuals), visuals, system)
        # The template has no system role and demands that roles alternate, so neighbouring messages are joined.
        joined = []
        for role, neighbours in groupby(messages, key=_choose_template_role):
            parts = [part for message in neighbours for part in message.parts]
            layouts = [part for part in parts if isinstance(part, Layout)]
            text = "\n\n".join(part for part in parts if isinstance(part, str) and part)
            joined.append(Message(role, (*layouts, text)))
        if joined and joined[0].role == "assistant":  # A client may open with a greeting, but the user must begin.
            joined.insert(0, Message("user", ("",)))
        return joined

    def build_visual_parts(self, layout: Layout) -> list[MessagePart]:
        """Return a layout for each image. The times of stills are in the turn's text already."""
        image_count = layout.group_count if layout.stills else 1
        return [layout] * image_count

    def render(self, messages: list[Message]) -> str:
        # As the processor does, we add the BOS token unless the template has written it.
        bos_token = self.tokenizer.bos_token or self.tokenizer.eos_token
        return bos_token + super().render(messages).removeprefix(bos_token)

    def expand_placeholder(self, layout: Layout) -> str:
        grid_shapes = []
        for grid in layout.grids:
            grid_shapes += [grid.rows, grid.columns]
        if layout.is_video:
            return self.processor.get_video_string(torch.tensor([layout.group_count, *grid_shapes]), layout.times)
        return self.processor.replace_image_token({"image_grids": [grid_shapes]}, 0)

    def measure_bidirectional_prefix(self, ids: list[int]) -> int:
        """Return the length up to and including the last media token, since all of those attend to each other."""
        media_ids = set(self.processor.image_token_ids)
        return max((index + 1 for index, token in enumerate(ids) if token in media_ids), default=0)


def _choose_template_role(message: Message) -> str:
    return "assistant" if message.role == "assistant" else "user"


def _refer_to_images_by_number(turns: Sequence[Turn], visuals: Sequence[Visual]) -> list[Turn]:
    """Return the turns with their media first, and with lines of text for what would be lost by moving them.

    A clip that is sent as stills leaves a line with the time of each. If media follow text in a turn, each picture of
    that turn leaves its label, so that the model can tell which words go with which picture.
    """
    remaining_visuals = iter(visuals)
    next_number = 1
    rewritten_turns = []
    for turn in turns:
        is_interleaved = len(turn.leading_media) < len(turn.media)
        lines = []
        for part in turn.parts:
            if isinstance(part, str):
                lines.append(part)
                continue
            layout = next(remaining_visuals).layout
            if layout.stills:
                lines.append(_describe_stills(layout, next_number))
            elif is_interleaved and len(visuals) > 1:  # The template gives a lone input no label.
                lines.append(f"Image {next_number}")
            next_number += layout.group_count
        rewritten_turns.append(turn.with_text("\n".join(lines)))
    return rewritten_turns


def _describe_stills(layout: Layout, first_number: int) -> str:
    stills = [f"image {number} at {time_s:.1f} s" for number, time_s in enumerate(layout.times, start=first_number)]
    return f"Frames of one video: {', '.join(stills)}."


PROMPTER = Molmo2Prompter
