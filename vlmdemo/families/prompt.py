"""A conversation to token ids, through the checkpoint's own chat template. No pixels are needed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, ClassVar

from transformers import AutoProcessor

from vlmdemo.core.errors import UserError
from vlmdemo.families.files import Json, read_json
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.request import Turn
from vlmdemo.families.tokens import SafeTokenizer

Part = str | Layout  # text, or one placeholder for an image, a still or a video


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    visuals: tuple[Visual, ...]
    slots: list[int]  # where the visual tokens stand, in the order of `visuals`
    reasoning_open: bool
    bidirectional_prefix: int = 0  # tokens before this one see later ones, so they can only be computed together
    system: str = ""

    @property
    def first_slots(self) -> list[int]:
        """Where in `slots` each visual begins, once the prompt is pruned."""
        return [0, *accumulate(visual.tokens for visual in self.visuals)][:-1]


def _parts(layout: Layout) -> list[Part]:
    if not layout.stills:
        return [layout]
    return [part for time in layout.times for part in (f"Frame at {time:.1f} s:", layout)]


def build_messages(
    turns: Sequence[Turn],
    visuals: Sequence[Visual],
    system: str,
    escape: Callable[[str], str] = str,
    parts_of: Callable[[Layout], list[Part]] = _parts,
) -> list[Message]:
    messages = [Message("system", (escape(system),))] if system.strip() else []
    remaining = iter(visuals)
    for turn in turns:
        parts: list[Part] = []
        for part in turn.parts:
            if isinstance(part, str):
                parts.append(escape(part))
            else:
                parts += parts_of(next(remaining).layout)
        messages.append(Message(turn.role, tuple(parts) or ("",)))
    return messages


class Prompter:
    placeholders: ClassVar[tuple[str, ...]]  # what the template writes for an image or a video
    slot_tokens: ClassVar[tuple[str, ...]]  # tokens that carry visual features
    stop_tokens: ClassVar[tuple[str, ...]]
    markers: ClassVar[tuple[str, ...]] = ()  # further strings that a user must not be able to type as tokens

    def __init__(self, folder: Path) -> None:
        self.processor = self.load_processor(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.template = self.processor.chat_template or self.tokenizer.chat_template
        if not self.template:
            raise UserError(f"{folder} has no chat template. Copy chat_template.jinja from the base model into it.")
        self.safe_tokenizer = SafeTokenizer(
            self.tokenizer, str(self.template), self.placeholders + self.slot_tokens + self.markers
        )
        self.slot_ids = self.safe_tokenizer.ids_of(self.slot_tokens)
        stated = read_json(folder / "generation_config.json").get("eos_token_id")
        self.stop_ids = self.safe_tokenizer.ids_of(self.stop_tokens) | set(
            stated if isinstance(stated, list) else [stated]
        )

    def load_processor(self, folder: Path) -> Any:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def build(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str = "") -> Prompt:
        """`visuals` are the media of all turns, in order."""
        messages = self.build_messages(turns, visuals, system)
        layouts = [part for message in messages for part in message.parts if isinstance(part, Layout)]
        pieces = re.split("|".join(map(re.escape, self.placeholders)), self.render(messages))
        if len(pieces) != len(layouts) + 1:
            raise UserError(
                f"This checkpoint's chat template wrote {len(pieces) - 1} placeholders for {len(layouts)} inputs. "
                "Copy the base model's chat template into it."
            )
        text = pieces[0] + "".join(self.expand(each) + after for each, after in zip(layouts, pieces[1:], strict=True))
        ids = self.safe_tokenizer.encode(text)
        slots = [at for at, token in enumerate(ids) if token in self.slot_ids]
        expected = sum(visual.layout.visual_tokens for visual in visuals)
        if len(slots) != expected:
            raise UserError(
                f"This checkpoint's tokenizer gave {len(slots)} visual tokens where its settings call for {expected}. "
                "Copy the base model's tokenizer and processor files into it."
            )
        return Prompt(
            ids, tuple(visuals), slots, text.rstrip().endswith("<think>"), self.bidirectional_prefix(ids), system
        )

    def format_for_display(self, ids: Sequence[int]) -> str:
        """The prompt as text, with each run of visual tokens, and each run of equal rows of them, written once."""
        pieces = []
        for visual, run in groupby(ids, self.slot_ids.__contains__):
            tokens = list(run)
            text = self.tokenizer.backend_tokenizer.decode(tokens[:1] if visual else tokens, skip_special_tokens=False)
            pieces.append(f"⟨{text} × {len(tokens):,}⟩" if visual else text)
        rows = r"(⟨[^⟩]{1,40}⟩<\w{1,20}>)\1+"
        return re.sub(rows, lambda found: f"⟨{found[1]} × {len(found[0]) // len(found[1])}⟩", "".join(pieces))

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        return build_messages(turns, visuals, system, self.safe_tokenizer.escape_special, self.parts)

    def parts(self, layout: Layout) -> list[Part]:
        return _parts(layout)

    def render(self, messages: list[Message]) -> str:
        # Always typed parts: some templates silently drop content that is a plain string.
        chat = [{"role": message.role, "content": [_typed(part) for part in message.parts]} for message in messages]
        own = None if self.processor.chat_template else self.template
        return self.processor.apply_chat_template(chat, chat_template=own, add_generation_prompt=True, tokenize=False)

    def expand(self, layout: Layout) -> str:
        """The text that replaces one placeholder."""
        raise NotImplementedError

    def bidirectional_prefix(self, ids: list[int]) -> int:
        return 0


def _typed(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "video" if part.is_video else "image"}
