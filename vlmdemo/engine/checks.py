"""Requests that a model cannot take are refused before any work."""

from collections.abc import Sequence

from vlmdemo.core.errors import Unable, UserError
from vlmdemo.core.fields import grammar_of
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.families.grounding import has_clip
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT, Request, Turn


def check_message(text: str, files: int, settings: Settings) -> None:
    if len(text) > settings.max_prompt_chars:
        raise UserError(
            f"The prompt has {len(text):,} characters; the limit is {settings.max_prompt_chars:,}. "
            "Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS."
        )
    if files > settings.max_attachments:
        raise UserError(
            f"The message has {files:,} attachments; the limit is {settings.max_attachments:,}. "
            "Remove some, use a batch, or raise VLMDEMO_MAX_ATTACHMENTS."
        )


def check_options(options: Options, settings: Settings) -> None:
    check_message(options.system, 0, settings)
    check_message(options.wording, 0, settings)
    if options.fields:
        grammar_of(options.fields)
    if options.max_new_tokens and options.max_new_tokens > settings.max_answer_tokens:
        raise UserError(
            f"The answer length is {options.max_new_tokens:,} tokens; the limit is {settings.max_answer_tokens:,}. "
            "Lower it, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )


def check_limits(request: Request, settings: Settings) -> None:
    check_options(request.options, settings)
    if len(request.answer_prefix) >= settings.max_answer_tokens:
        raise UserError(
            f"The answer cannot go on: it has reached the limit of {settings.max_answer_tokens:,} tokens. "
            "Ask for the rest in a new message, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )
    if request.options.fields and (task := request.turns[-1].task) in TASKS_WITH_OBJECT:
        raise UserError(f"{TASKS[task]} has its own form of answer, so it cannot have fields. Clear one of the two.")
    for turn in request.turns:
        check_message(turn.text, len({item.path for item in turn.media}), settings)


def check_task(checkpoint: Checkpoint, turns: Sequence[Turn]) -> None:
    last, media = turns[-1], [item for turn in turns for item in turn.media]
    if last.task is None:
        return
    if last.task not in TASKS:
        raise UserError(f"The task is {last.task!r}; it must be one of {', '.join(TASKS)}.")
    if reason := checkpoint.why_not(last.task):
        raise Unable(reason)
    if last.task == "track" and not has_clip(media):
        raise UserError("Track needs a video. Attach one, or choose Point.")
    if not media:
        raise UserError(f"{TASKS[last.task]} needs an image or a video. Attach one first.")
    if last.task in TASKS_WITH_OBJECT and not last.text.strip():
        raise UserError(f"{TASKS[last.task]} needs an object. Name it, such as: red cars")


def check_length(checkpoint: Checkpoint, tokens: int, visual_tokens: int) -> None:
    context = checkpoint.geometry.context
    if tokens >= context:
        ways = "Shorten the text, undo the long message"
        if visual_tokens > context // 10:
            ways = "Lower the budget, remove some attachments"
        raise Unable(
            f"This conversation takes at least {tokens:,} tokens ({visual_tokens:,} of them visual), and "
            f"{short_name(checkpoint.id)} has room for {context:,}. {ways}, or start a new conversation."
        )
