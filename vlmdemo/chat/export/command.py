"""The command that repeats an answer."""

import shlex
from collections.abc import Sequence

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import get_provenance
from vlmdemo.families.request import apply_template
from vlmdemo.media import find_shared_page_range


def make_command(thread: Sequence[Exchange], files: Sequence[str] | None = None) -> str | None:
    """For the last answer. None where flags cannot retell its conversation, and only a saved file can.

    The files go by their names, unless their paths are given.
    """
    flags, wording = _flags(thread[-1]), get_provenance(thread[-1])["wording"]
    first, *later = apply_template([each.question for each in thread], wording)
    for earlier in thread[:-1]:
        if earlier.answer.finish not in ("stop", "length", "repeat") or _flags(earlier) != flags:
            return None
        if get_provenance(earlier)["wording"] != wording:
            return None
    if any(each.answer.closer and each.answer.closer.chosen for each in thread):
        return None
    if any(each.media or each.task for each in later):
        return None
    media = first.media
    names = list(dict.fromkeys(item.path.name for item in media))
    if len(names) != len({item.path for item in media}):
        return None
    pages = find_shared_page_range(media)
    if pages is None:
        return None
    if pages:
        flags.append(f"--pages={pages}")
    if len(regions := {item.region for item in media}) > 1:
        return None
    for region in filter(None, regions):
        parts = ("region", region.box), ("span", region.span)
        flags += [f"--{name}={','.join(map(str, values))}" for name, values in parts if values]
    flags += [f"--task={first.task}"] if first.task else []
    flags += [f"--then={each.text}" for each in later]
    words = [first.text, *(names if files is None else files)]
    if any(word.startswith("-") for word in words):
        return shlex.join(["vlmdemo", "ask", *flags, "--", *words])
    return shlex.join(["vlmdemo", "ask", *words, *flags])


def _flags(exchange: Exchange) -> list[str]:
    made, request, started = get_provenance(exchange), exchange.request, exchange.answer.started
    assert request and started
    names = ["model", "budget"]
    # A server may refuse an extraction's long default, and only on Auto is it then asked again without one.
    if request.options.max_new_tokens or not (made["fields"] and started.is_remote):
        names.append("max_new_tokens")
    names += [name for name in ("pruning", "system", "fields", "presence_penalty") if made[name]]
    if made["temperature"]:
        names += ["temperature", "top_p", *(["top_k"] if made["top_k"] else []), "seed"]
    elif request.options.temperature == 0 and (started.reasoning_open or started.is_remote):
        names.append("temperature")  # without it, a Thinking model would sample
    flags = [f"--{name.replace('_', '-')}={made[name]}" for name in names]
    flags += [f"--{name}" for name, on in (("trim", made["trim"]), ("closer", exchange.answer.closer)) if on]
    if started.settings_file:
        flags.append(f"--settings={started.settings_file}")
    if request.four_bit:
        flags.append("--4bit")
        if method := started.four_bit_method:
            flags.append(f"--4bit-method={method}")
    return flags
