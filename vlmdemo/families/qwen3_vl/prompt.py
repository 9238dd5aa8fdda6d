from vlmdemo.families.layout import Layout
from vlmdemo.families.prompt import Prompter

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_START, _END = "<|vision_start|>", "<|vision_end|>"


class Qwen3VLPrompter(Prompter):
    placeholders = (_START + _IMAGE + _END, _START + _VIDEO + _END)
    slot_tokens = (_IMAGE, _VIDEO)
    stop_tokens = ("<|im_end|>", "<|endoftext|>")

    def expand(self, layout: Layout) -> str:
        if not layout.is_video:
            return _START + _IMAGE * layout.group_tokens + _END
        pair = _START + _VIDEO * layout.group_tokens + _END
        return "".join(f"<{time:.1f} seconds>{pair}" for time in layout.group_times)


PROMPTER = Qwen3VLPrompter
