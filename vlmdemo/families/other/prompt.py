"""The prompt of a model of no family, which its own processor builds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import PaliGemmaProcessor

from vlmdemo.families.files import Json
from vlmdemo.families.prompt import Message, Prompter

# PaliGemma cannot chat. It takes the pictures, and then one instruction such as "detect cat".
_PALIGEMMA_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content if part.type == 'image' %}<image>{% endfor %}"
    "{% endfor %}{% for part in messages[-1].content if part.type == 'text' %}{{ part.text }}{% endfor %}"
)


class ProcessorPrompter(Prompter):
    """The processor expands the placeholders and needs the pictures for that, so `build_inputs` replaces `build`."""

    placeholders = ()
    slot_tokens = ()
    stop_tokens = ()

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.stop_ids.add(self.tokenizer.eos_token_id)
        self.stop_ids.discard(None)

    def write_missing_template(self) -> str | None:
        return _PALIGEMMA_TEMPLATE if isinstance(self.processor, PaliGemmaProcessor) else None

    def build_inputs(self, messages: Sequence[Message], pictures: Sequence[Image.Image], options: Json) -> Any:
        """Return the tensors that `generate` takes.

        `pictures` has one picture for each layout in the messages, and `options` are for the image processor.
        """
        remaining_pictures = iter(pictures)
        chat = []
        for message in messages:
            content: list[Json] = []
            for part in message.parts:
                if isinstance(part, str):
                    # The processor tokenizes this itself, and does not know our escape mark.
                    content.append({"type": "text", "text": self.safe_tokenizer.escape_for_other_tokenizer(part)})
                else:
                    content.append({"type": "image", "image": next(remaining_pictures)})
            chat.append({"role": message.role, "content": content})
        return self.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )


PROMPTER = ProcessorPrompter
