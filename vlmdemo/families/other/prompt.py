from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from vlmdemo.families.layout import Layout
from vlmdemo.families.prompt import Message, Prompter


class ProcessorPrompter(Prompter):
    """Its processor expands the placeholders, so the prompt is known only once the pictures are."""

    placeholders = slot_tokens = stop_tokens = ()

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.stop_ids = (self.stop_ids | {self.tokenizer.eos_token_id}) - {None}

    def build_inputs(self, messages: Sequence[Message], pictures: Sequence[Image.Image]) -> Any:
        remaining = iter(pictures)

        def typed(part: str | Layout) -> dict[str, Any]:
            if isinstance(part, Layout):
                return {"type": "image", "image": next(remaining)}
            return {"type": "text", "text": self.safe_tokenizer.escape_for_server(part)}

        chat = [{"role": each.role, "content": list(map(typed, each.parts))} for each in messages]
        own = None if self.processor.chat_template else self.template
        return self.processor.apply_chat_template(
            chat, chat_template=own, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )


PROMPTER = ProcessorPrompter
