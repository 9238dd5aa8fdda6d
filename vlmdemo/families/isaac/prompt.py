from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, Qwen3Config

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, Prompter
from vlmdemo.families.request import Turn

_IMAGE = "<image>"  # not a token
_SLOT = "<|image_pad|>"  # Isaac has no token for a slot; this one's embedding is overwritten


class IsaacPrompter(Prompter):
    placeholders = (_IMAGE,)
    slot_tokens = (_SLOT,)
    stop_tokens = ("<|im_end|>", "<|endoftext|>")

    def load_processor(self, folder: Path) -> Any:
        # With a config at hand, transformers does not try to read Isaac's, which points at remote code.
        return AutoTokenizer.from_pretrained(folder, config=Qwen3Config(), trust_remote_code=False)

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        # As in training, each image and each text is a turn of its own.
        whole = super().build_messages(turns, visuals, system)
        return [Message(message.role, (part,)) for message in whole for part in message.parts]

    def render(self, messages: list[Message]) -> str:
        # The template drops all but strings.
        chat = [
            {"role": message.role, "content": part if isinstance(part, str) else _IMAGE}
            for message in messages
            for part in message.parts
        ]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def expand(self, layout: Layout) -> str:
        return _SLOT * layout.group_tokens


PROMPTER = IsaacPrompter
