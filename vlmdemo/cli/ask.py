"""`vlmdemo ask`: one conversation, held with each model in turn."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Generator, Iterable
from contextlib import closing, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmdemo.api.lines import make_answer_line
from vlmdemo.chat import saved
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.export.script import make_script
from vlmdemo.chat.record import explain_cut_answer, get_provenance
from vlmdemo.cli.answer_pictures import save_answer
from vlmdemo.cli.output import Output, printable
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Event, Progress, Started
from vlmdemo.engine.checkpoints import resolve, resolve_if_known
from vlmdemo.engine.closer import ChosenRegion, CloserStart
from vlmdemo.engine.defaults import choose_sampling_after_loop
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, check_range_applies, cut_region, open_media
from vlmdemo.views.summary import describe_closer_looks, list_answer_facts

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine


def run(arguments: Namespace, settings: Settings) -> int:
    output = Output(arguments.json)
    if not arguments.code or arguments.json:
        return _run(arguments, settings, output)
    with redirect_stdout(sys.stderr):  # so that the output can be saved and run as it is
        status = _run(arguments, settings, output)
    print(output.script, end="")
    return status


def _run(arguments: Namespace, settings: Settings, output: Output) -> int:
    if arguments.repeat:
        _repeat(arguments, settings, output)
        return int(output.failed)
    try:
        check_message(max([arguments.prompt, *arguments.then], key=len), len(arguments.files), settings)
    except UserError as error:
        output.failure(error)
        return 1
    media: list[Media] = []
    for file in arguments.files:
        try:
            media += [cut_region(each, arguments.region) for each in open_media(file, settings, arguments.pages)]
        except UserError as error:
            output.failure(error, file=file)
    if output.failed:
        return 1  # An answer about some of the files would pass for one about all of them.
    try:
        check_range_applies(media, arguments.pages)
    except UserError as error:
        output.failure(error, file=arguments.files[0])
        return 1
    engine = _engine(settings)
    for model in settings.models or [engine.default_model]:
        conversation = Conversation([Column(model, settings.four_bit)], arguments.options)
        (thread,) = conversation.threads
        try:
            for prompt in [arguments.prompt, *arguments.then]:
                conversation.ask(
                    Turn.from_user(prompt) if thread else Turn.from_user(prompt, tuple(media), arguments.task)
                )
                with closing(conversation.run(engine)) as steps:
                    _show(thread[-1], (event for _, event in steps), output, with_notes=len(thread) == 1)
                _report(thread[-1], engine, arguments, output, command=make_command(thread, arguments.files))
        except UserError as error:
            output.failure(error, model=model)
    return int(output.failed)


def _engine(settings: Settings) -> "Engine":
    from vlmdemo.engine.engine import Engine  # only now, so that no refusal waits for torch

    return Engine(settings)


def _repeat(arguments: Namespace, settings: Settings, output: Output) -> None:
    with tempfile.TemporaryDirectory() as folder:
        threads = saved.read(arguments.repeat, Path(folder), settings, resolve_if_known).threads
        for name, count in (("column", len(threads)), ("turn", len(threads[0]))):
            if not 1 <= (number := count if vars(arguments)[name] is None else vars(arguments)[name]) <= count:
                raise UserError(f"{arguments.repeat.name} has no {name} {number}; it has {count}.")
        for thread in threads[arguments.column - 1 : arguments.column] if arguments.column else threads:
            before = thread[(arguments.turn or 0) - 1]
            request, started = before.request, before.answer.started
            try:
                if not (request and started):
                    raise UserError("That question was saved with no answer, so there is none to repeat.")
                engine = _engine(replace(settings, four_bit_method=started.four_bit_method or settings.four_bit_method))
                exchange = Exchange(before.question, request=before.resolved_request)
                with closing(exchange.run(_again(before, engine))) as events:
                    _show(exchange, events, output, with_notes=len(request.turns) == 1)
                was, now = get_provenance(before), get_provenance(exchange)
                same = exchange.answer.text == before.answer.text
                _report(exchange, engine, arguments, output, same_text=same)
                changes = [f"{name} was {was[name]} and is {now[name]}" for name in was if was[name] != now[name]]
                output.note("; ".join(["The same text as was saved" if same else "Not the saved text", *changes]) + ".")
            except UserError as error:
                output.failure(error, model=request and request.model)


def _again(before: Exchange, engine: "Engine") -> Generator[Event, None, None]:
    request, closer = before.resolved_request, before.answer.closer
    if closer and closer.chosen:
        return engine.answer(request, CloserStart(closer.answers[0], ChosenRegion(closer.input, closer.regions[0])))
    return engine.answer(request)


def _report(exchange: Exchange, engine: "Engine", arguments: Namespace, output: Output, **more: Any) -> None:
    answer = exchange.answer
    assert answer.started is not None
    if not output.as_json:
        output.result({}, "")  # ends the streamed line
    pictures = save_answer(exchange, engine, arguments.attention, arguments.out, output) if arguments.out else {}
    if arguments.code:
        more["code"] = output.script = make_script(arguments.code, exchange, arguments.files)
    if output.as_json:
        output.result(make_answer_line(exchange) | more | pictures, "")
    else:
        output.note(f"[{', '.join(list_answer_facts(answer))}]")
        doubts = [note.text for note in answer.started.notes if note.kind == "server_layout"]
        notes = [
            *doubts,
            *describe_closer_looks(answer),
            exchange.grounding_result.note,
            explain_cut_answer(answer, "--max-new-tokens"),
            _loop_note(exchange),
        ]
        for note in filter(None, [*notes, pictures and f"The pictures are in {arguments.out}."]):
            output.note(str(note))


def _loop_note(exchange: Exchange) -> str:
    if exchange.answer.finish != "repeat" or exchange.request is None:
        return ""
    sampling = asdict(choose_sampling_after_loop(resolve(exchange.request.model)))
    if exchange.answer.started and sampling == asdict(exchange.answer.started.options.sampling):
        return "The model fell into a loop. Retry with another --seed."
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in sampling.items() if value is not None)
    return f"The model fell into a loop. Retry with sampling: {flags}"


def _show(exchange: Exchange, events: Iterable[Event], output: Output, with_notes: bool) -> None:
    """Print the answer as it comes. A failure raises."""
    answer, shown = exchange.answer, 0
    for event in events:
        if isinstance(event, Progress):
            output.progress(event)
        elif output.as_json:
            continue
        elif isinstance(event, Started):
            if with_notes and not answer.tokens:
                for note in (answer.first_look.started or event).notes:
                    output.note(note.text)
        elif text := answer.text:
            output.end_progress()
            print(printable(text[shown:]), end="", flush=True)
            shown = len(text)
        elif answer.reasoning:
            output.progress(Progress(f"Reasoning: {len(answer.tokens)} tokens"))
    if exchange.error:
        raise UserError(exchange.error)
