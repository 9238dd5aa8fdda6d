import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from vlmdemo import __version__
from vlmdemo.chat.column import SETTINGS, SWITCHES, TEXTS, Column
from vlmdemo.cli.bench.measures import MEASURES
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import is_schema
from vlmdemo.core.options import Options, parse_budget
from vlmdemo.core.settings import FILE_NAME, Settings, load_settings, parse_setting
from vlmdemo.engine.job import check_options
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT
from vlmdemo.media import parse_pages, parse_region

_SHARED = {
    "--model": {
        "action": "append",
        "default": [],
        "dest": "models",
        "metavar": "ID",
        "help": "a hub id, a local folder or a name in the settings file; may be repeated",
    },
    "--4bit": {
        "action": "store_true",
        "default": None,
        "dest": "four_bit",
        "help": "quantize the language model to 4 bits",
    },
    "--4bit-method": {
        "choices": ["auto", "int4", "nf4"],
        "dest": "four_bit_method",
        "help": "what 4-bit means (default: int4 on a CPU, nf4 on a GPU)",
    },
    "--device": {"metavar": "D", "help": "auto (the default), cpu, mps, cuda or cuda:N"},
    "--budget": {
        "default": "auto",
        "metavar": "N|auto|released",
        "help": "most visual tokens for one image or video (default: auto)",
    },
    "--pruning": {
        "type": float,
        "default": 0.0,
        "metavar": "RATE",
        "help": "the share of a video's tokens to drop, where the model allows (default: 0)",
    },
    "--out": {"type": Path, "metavar": "DIR", "help": "write the pictures to this folder"},
    "--max-new-tokens": {"type": int, "metavar": "N", "help": "default: 1024, more for a task or a model that reasons"},
    "--temperature": {
        "type": float,
        "metavar": "T",
        "help": "default: 0, which is greedy; for a Thinking model, its maker's sampling with seed 0",
    },
    "--top-p": {"type": float, "metavar": "P", "help": "default: 1"},
    "--top-k": {"type": int, "metavar": "N", "help": "sample among the N likeliest tokens (default: 0, all)"},
    "--presence-penalty": {"type": float, "metavar": "P", "help": "against tokens already used (default: 0)"},
    "--seed": {"type": int, "metavar": "N", "help": "default: drawn at random, and reported"},
    "--system": {"default": "", "metavar": "TEXT", "help": "a system prompt"},
    "--fields": {"default": "", "metavar": "A,B,C", "help": "make the answer a JSON object with these fields"},
    "--schema": {"metavar": "FILE", "help": "make the answer fit this JSON Schema"},
    "--pages": {"metavar": "RANGE", "help": "of each document, such as 2 or 1-3,7 (default: all)"},
    "--region": {"metavar": "X0,Y0,X1,Y1", "help": "only this box of each file, in the upright original's pixels"},
    "--span": {"metavar": "START,END", "help": "only these seconds of each clip"},
    "--trim": {"action": "store_true", "help": "leave out the blank margins of pictures"},
    "--closer": {"action": "store_true", "help": "ask again where the model looked, and keep the surest answer"},
    "--json": {"action": "store_true", "help": "print one JSON object a line"},
}


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
    """Exits with status 2 on a wrong call."""
    parser = argparse.ArgumentParser(
        prog="vlmdemo",
        description="Chat with vision-language models and see how each one cuts up its input.",
        epilog="With no command, vlmdemo serves the page.",
    )
    parser.add_argument("--version", action="version", version=f"vlmdemo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_commands(commands)
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        argv = ["serve", *argv]
    if argv[0] not in commands.choices:
        parser.parse_args(argv)  # prints the help, the version or the error, and exits
    command = commands.choices[argv[0]]
    # parse_intermixed_args mishandles "--".
    read = command.parse_args if "--" in argv else command.parse_intermixed_args
    arguments = read(argv[1:], argparse.Namespace(command=argv[0]))
    try:
        return arguments, _checked(arguments)
    except UserError as error:
        command.error(str(error))


def _add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def command(name: str, summary: str, *shared: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous and break a script.
        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag in shared:
            parser.add_argument(flag, **_SHARED[flag])  # type: ignore[arg-type]
        parser.add_argument("--settings", type=Path, metavar="FILE", help=f"default: {FILE_NAME}, if it is here")
        return parser

    serve = command("serve", "Serve the page.", "--model", "--4bit", "--4bit-method", "--device")
    serve.add_argument("--host", metavar="H", help="default: GRADIO_SERVER_NAME, or else 127.0.0.1")
    serve.add_argument("--port", type=int, metavar="N", help="default: the first free one from 7860")
    serve.add_argument("--share", action="store_true", help="also get a link from Gradio, with a generated password")
    serve.add_argument(
        "--public",
        action="store_true",
        default=None,
        help="let anyone who reaches it use all listed models, also those with an API key; --share needs no password",
    )
    serve.add_argument("--root-path", metavar="/PATH", help="the sub-path at which a proxy serves the page")

    summary = "Check that this machine can run the models, and describe it for a bug report."
    command("doctor", summary, "--model", "--device", "--json")

    summary = "List the models on offer and whether they fit this machine."
    models = command("models", summary, "--model", "--device", "--json")
    models.add_argument(
        "--forget", metavar="SERVER", help="forget a server that was added in the page: its address, or a model's name"
    )

    summary = "Show how models cut up files, with nothing downloaded. By default, one model of each family."
    cutting = "--budget", "--pruning", "--pages", "--region", "--span", "--trim"
    inspect = command("inspect", summary, "--model", *cutting, "--device", "--out", "--json")
    inspect.add_argument("files", nargs="+", metavar="FILE")

    ask = command("ask", "Ask models about files.", *_SHARED)
    ask.add_argument("prompt", nargs="?", metavar="PROMPT", help="an empty one sends the files alone")
    ask.add_argument("files", nargs="*", default=[], metavar="FILE")
    ask.add_argument("--then", action="append", default=[], metavar="PROMPT", help="a follow-up; may be repeated")
    ask.add_argument("--task", choices=TASKS, help="ask in each family's own words; PROMPT then names the object")
    ask.add_argument("--attention", action="append", default=[], metavar="WORD", help="with --out, draw its attention")
    ask.add_argument("--code", choices=("transformers", "openai"), help="print a script that gives the answer")
    ask.add_argument("--repeat", type=Path, metavar="SAVED", help="answer a saved conversation's question again")
    ask.add_argument("--turn", type=int, metavar="N", help="with --repeat: which question, from 1 (default: the last)")
    ask.add_argument("--column", type=int, metavar="N", help="with --repeat: which column, from 1 (default: each)")

    summary = (
        "Put prompts to every file of a folder, or a table's questions, in several models. Run it again to resume."
    )
    batch = command(
        "batch", summary, *(flag for flag in _SHARED if flag not in ("--out", "--pages", "--region", "--span"))
    )
    batch.add_argument(
        "source", type=Path, metavar="FOLDER|TABLE", help="CSV, XLSX, JSON or Parquet: file, prompt, expected"
    )
    own = ", ".join([*SWITCHES, *(f"{name}=" for name in (*SETTINGS, *TEXTS))])
    batch.add_argument(
        "--column",
        action="append",
        default=[],
        dest="columns",
        metavar="'ID,4bit,budget=N'",
        help=f"a model with settings of its own: {own}; may be repeated",
    )
    batch.add_argument("--prompt", action="append", default=[], dest="prompts", metavar="TEXT", help="may be repeated")
    batch.add_argument("--sweep", action="store_true", help="try each column at three budgets, and in 4-bit too")
    batch.add_argument("--task", choices=TASKS, help="ask in each family's own words; a prompt then names the object")
    batch.add_argument("--metric", choices=METRICS, help="decide by a benchmark's own score")
    batch.add_argument("--limit", type=int, metavar="N", help="ask an even sample of this many questions")
    batch.add_argument("--encoding", metavar="NAME", help="of a table that is not Unicode (default: cp1252)")
    batch.add_argument("--out", type=Path, required=True, metavar="DIR", help="for results.jsonl and report.html")

    summary = "Time vlmdemo against transformers' generate, and its video reader against decord."
    bench = command("bench", summary, "--model", "--4bit-method", "--device", "--json")
    bench.add_argument("--runs", type=int, default=1, metavar="N", help="repeat, and report medians (default: 1)")
    bench.add_argument("--only", action="append", choices=MEASURES, metavar="MEASURE", help="may be repeated")
    bench.add_argument("--peer", type=_address, metavar="URL", help="also measure this OpenAI-compatible server")
    bench.add_argument(
        "--random-weights", action="store_true", help="the default for a catalog model that is not downloaded"
    )


def _address(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("it must be an address such as http://127.0.0.1:8080/v1")
    return text


def _text_of(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file} cannot be read ({getattr(error, 'strerror', 'it is not UTF-8')}).") from None


def _check_ask(arguments: argparse.Namespace) -> None:
    cuts = arguments.region or arguments.trim or arguments.closer
    if arguments.repeat:
        others = arguments.then, arguments.models, arguments.task, arguments.fields, cuts
        if arguments.prompt is not None or any(others):
            raise UserError("--repeat takes the question, the model and its settings from the saved file.")
        return
    if arguments.turn is not None or arguments.column is not None:
        raise UserError("--turn and --column go with --repeat.")
    if arguments.code and len(arguments.models) > 1 and not arguments.json:
        raise UserError("--code prints one script. Name one model, or add --json.")
    if arguments.prompt is None:
        raise UserError("PROMPT is missing.")
    if not (arguments.prompt.strip() or arguments.files) or not all(map(str.strip, arguments.then)):
        raise UserError("There is nothing to ask: a prompt is empty and has no file.")
    if os.path.splitext(arguments.prompt)[1] and os.path.isfile(arguments.prompt):  # noqa: PTH113, PTH122 (never raise)
        raise UserError(f'The prompt comes first, and {arguments.prompt} is a file. To send it alone, give "".')
    if cuts and not arguments.files:
        raise UserError("--region, --span, --trim and --closer work on a file, and none is given.")
    if arguments.attention and not (arguments.out and arguments.files):
        raise UserError("--attention draws on a file and writes a picture, so it needs a FILE and --out.")
    if arguments.task in TASKS_WITH_OBJECT and not arguments.prompt.strip():
        raise UserError(f"--task {arguments.task} needs an object. Give it as the prompt, such as: mugs")


def _root_path(given: str | None) -> str | None:
    if given is None:
        return None
    if not re.fullmatch(r"/?([\w~-][\w.~@-]*/)*([\w~-][\w.~@-]*)?", given, re.ASCII):
        raise UserError(f"--root-path is {given!r}; it must be a path such as /vlm, with no host.")
    return f"/{given.strip('/')}".rstrip("/")


def _checked(arguments: argparse.Namespace) -> Settings:
    given = vars(arguments)
    if "budget" in given:
        arguments.budget = parse_budget(arguments.budget)
    if given.get("schema"):
        if arguments.fields:
            raise UserError("--fields and --schema both give the answer's shape. Leave one out.")
        arguments.fields = _text_of(arguments.schema).strip()
        if not is_schema(arguments.fields):
            raise UserError(f"{arguments.schema} is not a JSON Schema, which begins with {{.")
    if "region" in given:
        arguments.region = parse_region(arguments.region, arguments.span)
    if arguments.command == "ask":
        _check_ask(arguments)
    if arguments.command == "batch":
        arguments.columns = [Column.parse(spec, _text_of) for spec in arguments.columns]
    if given.get("pages") is not None:
        arguments.pages = parse_pages(arguments.pages)
    if given.get("runs", 1) < 1:
        raise UserError(f"--runs is {arguments.runs}; it must be at least 1.")
    if given.get("port") is not None and not 0 < arguments.port < 65536:
        raise UserError(f"--port is {arguments.port}; it must be from 1 to 65535.")
    if given.get("share") and given.get("root_path"):
        raise UserError("--share gives a link of its own, which has no sub-path. Leave out --root-path.")
    settings = load_settings(
        arguments.settings,
        host=given.get("host"),
        port=given.get("port"),
        share=given.get("share"),
        public=given.get("public"),
        root_path=_root_path(given.get("root_path")),
        models=tuple(arguments.models),
        four_bit=given.get("four_bit"),
        four_bit_method=given.get("four_bit_method"),
        device=None if arguments.device is None else parse_setting("device", arguments.device, "--device"),
    )
    arguments.options = Options(**{each.name: given[each.name] for each in fields(Options) if each.name in given})
    check_options(arguments.options, settings)
    return settings
