"""`vlmdemo ask`: one conversation, held with each model in turn."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from vlmdemo.answer import Answer, Progress, Started
from vlmdemo.cli.answer_pictures import save_answer
from vlmdemo.cli.output import Output, printable
from vlmdemo.conversation import Request, Turn
from vlmdemo.engine.local import Engine
from vlmdemo.engine.offers import default_for
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange
from vlmdemo.media import Media, open_media
from vlmdemo.settings import Settings
from vlmdemo.views.summary import answer_facts


def run(arguments: Namespace, settings: Settings) -> int:
    output = Output(arguments.json)
    media: list[Media] = []
    for file in arguments.files:
        try:
            media += open_media(file, settings)
        except UserError as error:
            output.failure(error, file=file)
    if arguments.files and not media:
        return 1  # an answer about no file at all would pass for one about the files
    engine = Engine(settings)
    for model in settings.models or [default_for(engine.pool)]:
        try:
            _converse(engine, model, tuple(media), arguments, output)
        except UserError as error:
            output.failure(error, model=model)
    return int(output.failed)


def _converse(engine: Engine, model: str, media: tuple[Media, ...], arguments: Namespace, output: Output) -> None:
    turns: tuple[Turn, ...] = ()
    for prompt in [arguments.prompt, *arguments.then]:
        turns += (Turn("user", prompt) if turns else Turn("user", prompt, media, arguments.task),)
        exchange = _stream(engine, Request(model, turns, arguments.options, arguments.four_bit), output)
        answer = exchange.answer
        assert answer.started is not None
        turns += (Turn("assistant", answer.text),)
        saved = save_answer(exchange, engine, arguments.attention, arguments.out, output) if arguments.out else {}
        marks = [mark.record() for mark in exchange.grounded.marks]
        output.result({"prompt": prompt} | _record(answer, answer.started) | {"marks": marks} | saved, "")
        if not output.as_json:
            output.note(f"[{', '.join(answer_facts(answer))}]")
            for note in filter(None, [exchange.grounded.note, saved and f"The pictures are in {arguments.out}."]):
                output.note(str(note))


def _stream(engine: Engine, request: Request, output: Output) -> Exchange:
    exchange, shown = Exchange(request.turns[-1], request=request), ""
    answer = exchange.answer
    with closing(engine.answer(request)) as events:
        for event in events:
            exchange.add(event)
            if isinstance(event, Progress):
                output.progress(event)
            elif output.as_json:
                continue
            elif isinstance(event, Started):
                for note in event.notes if len(request.turns) == 1 else ():
                    output.note(note)
            elif answer.text:
                output.end_progress()
                print(printable(answer.text.removeprefix(shown)), end="", flush=True)
                shown = answer.text
            elif answer.reasoning:
                output.progress(Progress(f"Reasoning: {len(answer.tokens)} tokens"))
    return exchange


def _record(answer: Answer, started: Started) -> dict[str, Any]:
    return {
        "model": started.model,
        "text": answer.text,
        "reasoning": answer.reasoning,
        "token_ids": [token.id for token in answer.tokens],
        "prompt_tokens": started.prompt_tokens,
        "visual_tokens": started.visual_tokens,
        "reused_tokens": started.reused_tokens,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "precision": started.precision,
        "weights_bytes": started.weights_bytes,
        "budget": started.budget or "released",
        "seed": started.seed,
        "finish": answer.finish,
        "notes": started.notes,
        "probabilities": [round(token.probability, 5) for token in answer.tokens],
        "sent": started.prompt,
    }
