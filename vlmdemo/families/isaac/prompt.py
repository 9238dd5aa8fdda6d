"""Isaac's prompt. Its chat template is Qwen3's for plain text, and an image is a run of slots with no markers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, Qwen3Config

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, Prompter
from vlmdemo.families.request import Turn

_IMAGE_PLACEHOLDER = "<image>"  # This is plain text, and not a token.
# Perceptron's code has no token for a slot. Like vLLM, we use this one of Qwen3's, and overwrite its embedding.
_SLOT = "<|image_pad|>"


class IsaacPrompter(Prompter):
    placeholders = (_IMAGE_PLACEHOLDER,)
    slot_tokens = (_SLOT,)
    stop_tokens = ("<|im_end|>", "<|endoftext|>")
    moves_media_to_front = False  # We write the placeholders ourselves.

    def load_processor(self, folder: Path) -> Any:
        # Given a config, transformers does not try to read Isaac's, which points at remote code.
        return AutoTokenizer.from_pretrained(folder, config=Qwen3Config(), trust_remote_code=False)

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        # As in training, each image and each text is a message of its own.
        messages = super().build_messages(turns, visuals, system)
        return [Message(message.role, (part,)) for message in messages for part in message.parts]

    def render(self, messages: list[Message]) -> str:
        # The template silently drops content that is not a plain string, so we write the placeholders ourselves.
        chat = []
        for message in messages:
            for part in message.parts:
                content = part if isinstance(part, str) else _IMAGE_PLACEHOLDER
                chat.append({"role": message.role, "content": content})
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def expand_placeholder(self, layout: Layout) -> str:
        return _SLOT * layout.group_tokens


PROMPTER = IsaacPrompter
