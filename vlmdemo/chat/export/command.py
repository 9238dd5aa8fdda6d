"""Write the `vlmdemo ask` command that repeats an answer."""

import shlex
from collections.abc import Sequence
from typing import Any

from vlmdemo.chat.conversion import find_message, join_question, list_messages
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.options import SHARED_OPTIONS, Option, Options, sort_options
from vlmdemo.families.request import apply_template
from vlmdemo.media import Media, find_shared_page_range

_OPTIONS_IN_FLAG_ORDER = sort_options(
    SHARED_OPTIONS, first=("budget", "max_new_tokens", "pruning", "system", "fields", "presence_penalty")
)
_REPEATABLE_FINISHES = ("stop", "length", "repeat")  # A second run would end at the same token.


def make_command(thread: Sequence[Exchange], files: Sequence[str] | None = None) -> str | None:
    """Return the command that gives a thread's last answer again, or None if the flags cannot express it.

    If `files` is given, it is written as the command's file arguments. Otherwise those are the attachments' names.
    """
    if thread[-1].question.is_conversion:  # It is sent without the earlier messages.
        thread = thread[find_message(thread, len(thread) - 1).start :]
    if not (thread[-1].answer.started and _has_repeatable_answers(thread)):
        return None
    prompt_template = thread[-1].resolved_request.options.prompt_template
    if prompt_template and any(exchange.question.is_search for exchange in thread):
        return None  # The column's own prompt went around each frame's question, and no flag does that.
    questions = [join_question(thread[turns.start : turns.stop]) for turns in list_messages(thread)]
    first, *follow_ups = apply_template(questions, prompt_template)
    if questions[0].is_conversion and not first.is_conversion:
        return None  # The column's own prompt took the task's place, and no flag sends that page by page.
    if any(turn.media or turn.task for turn in follow_ups):
        return None  # `--then` takes only a text.
    file_names = list(dict.fromkeys(media.path.name for media in first.media))
    if len(file_names) != len({media.path for media in first.media}):
        return None  # Two files have the same name.
    media_flags = _list_media_flags(first.media)
    if media_flags is None:
        return None

    flags = _list_model_flags(thread[-1]) + media_flags
    if first.task:
        flags.append(f"--task={first.task}")
    flags += [f"--then={turn.text}" for turn in follow_ups]
    positionals = [first.text, *(file_names if files is None else files)]
    if any(positional.startswith("-") for positional in positionals):
        return shlex.join(["vlmdemo", "ask", *flags, "--", *positionals])
    return shlex.join(["vlmdemo", "ask", *positionals, *flags])


def _has_repeatable_answers(thread: Sequence[Exchange]) -> bool:
    """Tell whether one set of flags would give all of a thread's answers again."""
    *earlier_exchanges, last = thread
    flags = _list_model_flags(last)
    prompt_template = last.resolved_request.options.prompt_template
    for earlier in earlier_exchanges:
        if earlier.answer.finish not in _REPEATABLE_FINISHES:
            return False
        if _list_model_flags(earlier) != flags:
            return False
        if earlier.resolved_request.options.prompt_template != prompt_template:
            return False
    # No flag stands for a closer look at a region that the user chose.
    return not any(exchange.answer.closer and exchange.answer.closer.chosen for exchange in thread)


def _list_media_flags(media: Sequence[Media]) -> list[str] | None:
    """Return the flags for the pages and the region, or None if those differ from file to file."""
    pages = find_shared_page_range(media)
    regions = {item.region for item in media}
    if pages is None or len(regions) > 1:
        return None
    flags = []
    if pages:
        flags.append(f"--pages={pages}")
    region = media[0].region if media else None
    if region and region.box:
        flags.append("--region=" + ",".join(str(edge) for edge in region.box))
    if region and region.span:
        flags.append("--span=" + ",".join(str(seconds) for seconds in region.span))
    return flags


def _list_model_flags(exchange: Exchange) -> list[str]:
    """Return the flags for the model, its precision and the options that the answer had."""
    request = exchange.request
    started = exchange.answer.started
    first_started = exchange.answer.first_look.started
    assert request and started and first_started
    options = exchange.resolved_request.options
    options = options.with_sampling(options.sampling)  # Unset values become those of greedy decoding.

    flags = [f"--model={first_started.model}"]
    for option in _OPTIONS_IN_FLAG_ORDER:
        if _needs_flag(option, options, exchange):
            flags.append(_format_flag(option, options.get(option)))
    if started.settings_file:
        flags.append(f"--settings={started.settings_file}")
    if request.four_bit:
        flags.append("--4bit")
        if started.four_bit_method:
            flags.append(f"--4bit-method={started.four_bit_method}")
    return flags


def _needs_flag(option: Option, resolved: Options, exchange: Exchange) -> bool:
    """Tell whether the command must state an option. `resolved` are the options with their defaults filled in."""
    started = exchange.answer.started
    assert exchange.request and started
    requested = exchange.request.options
    if option.name == "max_new_tokens" and not requested.max_new_tokens and resolved.fields and started.is_remote:
        # The default answer length for fields is long, and a server may refuse it. vlmdemo then asks again with no
        # limit, but only if the user set no length. The flag would prevent that.
        return False
    # A Thinking model's prompt opens a reasoning block. For a model on a server, we cannot always see that prompt.
    may_be_thinking_model = started.reasoning_open or started.is_remote
    if option.name == "temperature" and requested.temperature == 0 and may_be_thinking_model:
        return True  # Without the flag, a Thinking model would sample.
    if option.name == "top_p":
        return bool(resolved.temperature)  # Even a top-p of 1 is stated beside the temperature.
    return option.has_effect(resolved.get(option), resolved.temperature)


def _format_flag(option: Option, value: Any) -> str:
    return option.flag if option.is_switch else f"{option.flag}={value}"
