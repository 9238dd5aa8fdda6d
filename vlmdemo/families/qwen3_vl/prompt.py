"""Qwen3-VL's prompt. An image is one run of slots, and a video is a timestamp and a run for each pair of frames."""

from vlmdemo.families.layout import Layout
from vlmdemo.families.prompt import Prompter

_IMAGE_SLOT = "<|image_pad|>"
_VIDEO_SLOT = "<|video_pad|>"
_VISION_START = "<|vision_start|>"
_VISION_END = "<|vision_end|>"


class Qwen3VLPrompter(Prompter):
    placeholders = (_VISION_START + _IMAGE_SLOT + _VISION_END, _VISION_START + _VIDEO_SLOT + _VISION_END)
    slot_tokens = (_IMAGE_SLOT, _VIDEO_SLOT)
    stop_tokens = ("<|im_end|>", "<|endoftext|>")

    def expand_placeholder(self, layout: Layout) -> str:
        if not layout.is_video:
            return _VISION_START + _IMAGE_SLOT * layout.group_tokens + _VISION_END
        frame_pair = _VISION_START + _VIDEO_SLOT * layout.group_tokens + _VISION_END
        return "".join(f"<{time_s:.1f} seconds>{frame_pair}" for time_s in layout.group_times)


PROMPTER = Qwen3VLPrompter
