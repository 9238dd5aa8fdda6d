"""The `vlmdemo ask` command: one conversation, held with each model in turn, or a saved question asked again.

With --closer, the answer about the whole inputs is the *first look*. The model is then asked again about regions of a
picture, which are its *closer looks*, and the surest answer is kept.
"""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmdemo.api.lines import make_answer_line, make_conversion_line, make_progress_line
from vlmdemo.api.web_page.destination import WebPageFile
from vlmdemo.api.web_page.page import ModelThread
from vlmdemo.chat import saved
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.conversion import Conversion
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.record import explain_cut_answer, explain_lone_tag, get_provenance
from vlmdemo.chat.searches import describe_stopped_search
from vlmdemo.cli.answer_pictures import save_answer_pictures, save_page_pictures
from vlmdemo.cli.convert import ConversionPrinter
from vlmdemo.cli.output import Output, printable
from vlmdemo.cli.scripts import ScriptExporter
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Event, Progress, Started
from vlmdemo.engine.checkpoints import resolve, resolve_if_known
from vlmdemo.engine.closer import ChosenRegion, CloserStart
from vlmdemo.engine.defaults import choose_sampling_after_loop
from vlmdemo.engine.job import check_message, check_pages
from vlmdemo.engine.moments.plan import find_clip, plan_search
from vlmdemo.engine.text_stream import AnswerReader
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media, check_range_applies, cut_region, open_media
from vlmdemo.views.detail import list_detail_warnings, suggest_more_frames
from vlmdemo.views.summary import describe_closer_looks, list_answer_facts

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine


def run(arguments: Namespace, settings: Settings) -> int:
    """Ask and print, and return the exit status."""
    command = _AskCommand(arguments, settings)
    if arguments.code and not arguments.code_file and not arguments.json:
        # Standard output gets only the script, so that it can be saved and run as it is.
        with redirect_stdout(sys.stderr):
            command.run()
    else:
        command.run()
    command.scripts.deliver_last()
    return int(command.output.failed)


class _AskCommand:
    def __init__(self, arguments: Namespace, settings: Settings) -> None:
        self._arguments = arguments
        self._settings = settings
        self.output = Output(arguments.json)
        self.scripts = ScriptExporter(arguments, self.output)
        self._web_page = WebPageFile(arguments.html, arguments.title, arguments.note) if arguments.html else None
        self._threads: list[ModelThread] = []  # All that was asked, for the web page.

    def run(self) -> None:
        if self._arguments.repeat:
            self._repeat_saved()
            return
        media = self._check_and_open_inputs()
        if self.output.failed:
            return  # An answer about some of the files would pass for one about all of them.
        engine = _start_engine(self._settings)
        with self._write_web_page_at_end():
            for model in self._settings.models or [engine.default_model]:
                try:
                    self._converse(engine, model, media)
                except UserError as error:
                    self.output.failure(error, model=model)

    @contextmanager
    def _write_web_page_at_end(self) -> Iterator[None]:
        """Write --html when the block ends. After Ctrl-C, it has the answers so far."""
        try:
            yield
        finally:
            if self._web_page:
                self._write_web_page(self._web_page)

    def _write_web_page(self, web_page: WebPageFile) -> None:
        if not any(exchange.has_content for thread in self._threads for exchange in thread.exchanges):
            self.output.note("No web page was written, since there is no answer.")
            return
        try:
            web_page.write(self._threads)
            self.output.note(f"The web page is {self._arguments.html}.")
        except UserError as error:
            self.output.failure(error)

    def _check_and_open_inputs(self) -> list[Media]:
        """Return the files' pictures, pages and clips. Whatever is wrong with the inputs is reported as a failure."""
        arguments = self._arguments
        longest_prompt = max([arguments.prompt, *arguments.then], key=len)
        try:
            check_message(longest_prompt, len(arguments.files), self._settings)
        except UserError as error:
            self.output.failure(error)
            return []
        media: list[Media] = []
        for file in arguments.files:
            try:
                media += [
                    cut_region(item, arguments.region) for item in open_media(file, self._settings, arguments.pages)
                ]
            except UserError as error:
                self.output.failure(error, file=file)
        if not self.output.failed:
            try:
                check_range_applies(media, pages=arguments.pages)
                if arguments.task == "when":
                    find_clip([Turn.from_user(media=media)])  # This raises unless there is just one.
                if arguments.task == "markdown":
                    check_pages(media)
                if arguments.task == "markdown" and arguments.code and len(media) > 1:
                    raise UserError("--code writes a script for one page. Choose it with --pages.")
            except UserError as error:
                self.output.failure(error, file=arguments.files[0] if arguments.files else None)
        return media

    def _converse(self, engine: "Engine", model: str, media: Sequence[Media]) -> None:
        """Ask one model the prompt about the media, and then each follow-up."""
        arguments = self._arguments
        conversation = Conversation([Column(model, self._settings.four_bit)], arguments.options)
        (thread,) = conversation.threads  # A thread is the list of one column's exchanges.
        self._threads.append(ModelThread(model, thread))
        questions = [Turn.from_user(arguments.prompt, tuple(media), arguments.task)]
        questions += [Turn.from_user(prompt) for prompt in arguments.then]
        for question in questions:
            conversation.ask(question)
            conversion = conversation.get_conversion(len(thread) - 1)
            if conversion:
                self._convert(engine, conversation, conversion)
                continue
            exchange = thread[-1]
            with closing(conversation.run(engine)) as steps:
                events = (step.event for step in steps)
                if question.is_search:
                    self._search(exchange, Request(model, (question,), arguments.options), events, engine)
                else:
                    self._stream_answer(exchange, events, with_input_notes=len(thread) == 1)
            self._report_answer(exchange, engine, command=make_command(thread, arguments.files))

    def _convert(self, engine: "Engine", conversation: Conversation, conversion: Conversion) -> None:
        """Convert the pages and print them. After Ctrl-C, the pages so far are still printed."""
        arguments = self._arguments
        model = conversation.columns[0].model
        printer = ConversionPrinter(conversion, self.output)
        try:
            with closing(conversation.run(engine)) as steps:
                printer.print_pages(steps)
        except KeyboardInterrupt:
            printer.print_ending()
            if self.output.as_json:
                self.output.result(make_conversion_line(conversion, model), "")
            raise
        if conversion.error:
            raise UserError(conversion.error)
        printer.print_ending()

        extra_fields: dict[str, Any] = {"command": make_command(conversion.pages, arguments.files)}
        answered_pages = [page for page in conversion.pages if page.answer.tokens]
        if arguments.out:
            extra_fields |= save_page_pictures(answered_pages, engine, arguments.attention, arguments.out, self.output)
            self.output.note(f"The pictures are in {arguments.out}.")
        if arguments.code:
            extra_fields["code"] = self.scripts.add(conversion.pages[0])
        if self.output.as_json:
            self.output.result(make_conversion_line(conversion, model) | extra_fields, "")

    def _repeat_saved(self) -> None:
        """Ask a turn of a saved conversation again: by default its last, in every column."""
        column_number = self._arguments.column
        turn_number = self._arguments.turn
        with tempfile.TemporaryDirectory() as folder, self._write_web_page_at_end():
            conversation = saved.read(
                self._arguments.repeat, Path(folder), self._settings, find_checkpoint=resolve_if_known
            )
            threads = conversation.threads
            self._check_saved_has("column", column_number, len(threads))
            self._check_saved_has("turn", turn_number, len(threads[0]))
            if column_number:
                threads = [threads[column_number - 1]]
            for thread in threads:
                earlier = thread[turn_number - 1] if turn_number else thread[-1]
                try:
                    self._repeat_exchange(earlier)
                except UserError as error:
                    self.output.failure(error, model=earlier.request.model if earlier.request else None)

    def _check_saved_has(self, noun: str, number: int | None, count: int) -> None:
        """Raise a UserError unless there is a column or turn of this number, counted from 1. With None, any will do."""
        if number is None:
            number = count
        if not 1 <= number <= count:
            raise UserError(f"{self._arguments.repeat.name} has no {noun} {number}; it has {count}.")

    def _repeat_exchange(self, earlier: Exchange) -> None:
        """Ask a saved exchange again, and say whether the text is the same and what else has changed."""
        request = earlier.request
        started = earlier.answer.started
        if not (request and started):
            raise UserError("That question was saved with no answer, so there is none to repeat.")
        four_bit_method = started.four_bit_method or self._settings.four_bit_method
        engine = _start_engine(replace(self._settings, four_bit_method=four_bit_method))
        # The resolved request has the budget, sampling and seed that the saved answer really used.
        exchange = Exchange(earlier.question, request=earlier.resolved_request)
        self._threads.append(ModelThread(request.model, [exchange]))
        with closing(exchange.run(_answer_again(earlier, engine))) as events:
            if earlier.question.is_search:
                self._search(exchange, earlier.resolved_request, events, engine)
            else:
                self._stream_answer(exchange, events, with_input_notes=len(request.turns) == 1)

        is_same_text = exchange.answer.text == earlier.answer.text
        self._report_answer(exchange, engine, same_text=is_same_text)
        before = get_provenance(earlier)
        now = get_provenance(exchange)
        remarks = ["The same text as was saved" if is_same_text else "Not the saved text"]
        remarks += [f"{name} was {before[name]} and is {now[name]}" for name in before if before[name] != now[name]]
        self.output.note("; ".join(remarks) + ".")

    def _search(self, exchange: Exchange, request: Request, events: Iterable[Event], engine: "Engine") -> None:
        """Print a search's plan, its progress and its spans. After Ctrl-C or a failure, those so far are printed."""
        _, clip = find_clip(request.turns)
        self.output.announce(plan_search(clip, resolve(request.model), request.options, engine.device).describe())
        answer = exchange.answer
        try:
            for event in events:
                if isinstance(event, Progress):
                    self.output.progress(event)
        except KeyboardInterrupt:
            answer.finish = answer.finish or "stopped"
            self.output.result(make_progress_line(exchange, request.model), describe_stopped_search(answer.scan))
            raise
        if exchange.error:
            if exchange.has_content and not self.output.as_json:
                self.output.result({}, describe_stopped_search(answer.scan))
            raise UserError(exchange.error)
        if answer.started and not self.output.as_json:
            for note in answer.started.notes:
                self.output.note(str(note))
            self.output.write(answer.text)

    def _stream_answer(self, exchange: Exchange, events: Iterable[Event], with_input_notes: bool) -> None:
        """Print the answer as it comes, and raise its error if it fails.

        Each event has already been added to `exchange.answer` when it arrives. `with_input_notes` also prints the notes
        on how the inputs were read and tiled, which only a conversation's first answer does.
        """
        answer = exchange.answer
        reader = AnswerReader(answer)
        for event in events:
            if isinstance(event, Progress):
                self.output.progress(event)
            elif self.output.as_json:
                continue
            elif isinstance(event, Started):
                if with_input_notes and not answer.tokens:  # A remote model sends `Started` again at the end.
                    # With --closer, the event may be about a region. The first look is about the user's own inputs.
                    first_started = answer.first_look.started or event
                    for note in _list_opening_notes(first_started):
                        self.output.note(note)
            elif not _must_wait_for_end(answer):
                new = reader.read_new()
                if new.text:
                    self.output.write(new.text)
                elif new.reasoning:
                    self.output.progress(Progress("Reasoning", detail=f"{len(answer.tokens)} tokens"))
        if exchange.error:
            if not self.output.as_json:
                print(printable(reader.read_new().text), end="", flush=True)
            raise UserError(exchange.error)

    def _report_answer(self, exchange: Exchange, engine: "Engine", **extra_fields: Any) -> None:
        """Handle --out and --code for a finished answer. Then print its JSON line, or its statistics and notes."""
        arguments = self._arguments
        if not self.output.as_json:
            self.output.end_line()
        picture_paths = {}
        if arguments.out:
            picture_paths = save_answer_pictures(exchange, engine, arguments.attention, arguments.out, self.output)
        if arguments.code:
            extra_fields["code"] = self.scripts.add(exchange)

        if self.output.as_json:
            self.output.result(make_answer_line(exchange) | extra_fields | picture_paths, "")
            return
        self.output.note(f"[{', '.join(list_answer_facts(exchange.answer))}]")
        for note in _list_closing_notes(exchange):
            self.output.note(note)
        if picture_paths:
            self.output.note(f"The pictures are in {arguments.out}.")


def _must_wait_for_end(answer: Answer) -> bool:
    """Tell whether to hold back a server's text, which may turn out to be reasoning, from a file or a pipe."""
    is_from_server = answer.started is not None and answer.started.is_remote
    return is_from_server and not answer.finish and not sys.stdout.isatty()


def _start_engine(settings: Settings) -> "Engine":
    from vlmdemo.engine.engine import Engine  # Imported late, so that bad input is reported before torch loads.

    return Engine(settings)


def _answer_again(earlier: Exchange, engine: "Engine") -> Generator[Event, None, None]:
    """Start the same request again. If the user had chosen a region for a closer look, the same one is used."""
    request = earlier.resolved_request
    closer = earlier.answer.closer
    if closer and closer.chosen:
        region = ChosenRegion(input_index=closer.input, region=closer.regions[-1])
        return engine.answer(request, CloserStart(first_answer=earlier.answer.first_look, chosen_region=region))
    return engine.answer(request)


def _list_opening_notes(started: Started) -> list[str]:
    """Return the notes on how the inputs were read and tiled. Those on gaps between frames go under the answer."""
    notes = list(started.notes)
    for visual in started.visuals:
        notes += [replace(note, text=f"{visual.media.name}: {note}") for note in list_detail_warnings(visual)]
    return [str(note) for note in notes if note.kind != "gaps"]


def _describe_gaps(started: Started) -> list[str]:
    """Return the notes on frames that are too far apart, followed by the flags that help."""
    notes = [str(note) for note in started.notes if note.kind == "gaps"]
    if not notes:
        return []
    count = max(suggest_more_frames(visual) or 0 for visual in started.visuals)
    more_frames = f"--frames {count}" if count else "--frames with a larger --budget or a shorter --span"
    return [*notes, f"For more frames, give {more_frames}. To search the whole clip for something, give --task when."]


def _list_closing_notes(exchange: Exchange) -> list[str]:
    """Return the notes that are known only once the answer has ended."""
    answer = exchange.answer
    assert answer.started is not None
    notes = [
        # A remote model reports its token count last, so only then can it be compared with the count that we expected.
        *(note for note in answer.started.notes if note.kind == "server_layout"),
        *_describe_gaps(answer.first_look.started or answer.started),
        *describe_closer_looks(answer),
        exchange.grounding_result.note,
        explain_lone_tag(answer),
        "If the marks are misplaced, give --box-format." if exchange.grounding_result.assumed_format else "",
        explain_cut_answer(answer, "--max-new-tokens"),  # If a limit ended it.
        _advise_after_loop(exchange),
    ]
    return [str(note) for note in notes if note]


def _advise_after_loop(exchange: Exchange) -> str:
    """Return the flags to try after an answer that repeated itself, or an empty text for any other answer."""
    has_looped = exchange.answer.finish == "repeat"
    if not has_looped or exchange.request is None:
        return ""
    sampling = asdict(choose_sampling_after_loop(resolve(exchange.request.model)))
    started = exchange.answer.started
    if started and sampling == asdict(started.options.sampling):
        return "The model fell into a loop. Retry with another --seed."
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in sampling.items() if value is not None)
    return f"The model fell into a loop. Retry with sampling: {flags}"
