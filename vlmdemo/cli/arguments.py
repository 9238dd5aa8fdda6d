"""Define the commands and their flags, and turn a command line into checked arguments and settings."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmdemo import __version__
from vlmdemo.chat.column import Column, list_spec_parts
from vlmdemo.chat.searches import make_search_refusal
from vlmdemo.cli.bench.measures import MEASURES
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import is_schema
from vlmdemo.core.options import SHARED_OPTIONS, Option, Options, parse_budget
from vlmdemo.core.settings import FILE_NAME, Settings, load_settings, parse_setting
from vlmdemo.engine.job import check_options
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT
from vlmdemo.media import parse_pages, parse_region

if TYPE_CHECKING:
    _Commands = argparse._SubParsersAction[argparse.ArgumentParser]

_MAX_PORT = 65535
_PATH_SEGMENT = r"[\w~-][\w.~@-]*"  # It cannot begin with a dot, which rules out "..".
_ROOT_PATH = re.compile(rf"/?({_PATH_SEGMENT}/)*({_PATH_SEGMENT})?", re.ASCII)


def _make_flag_keywords(option: Option) -> dict[str, Any]:
    """Return the keywords for `add_argument` that make an option's flag."""
    if option.is_switch:
        return {"action": "store_true", "help": option.help}
    return {
        "type": option.value_type if option.is_number else str,
        "default": Options().get(option),
        "metavar": option.metavar,
        "help": option.help,
    }


_OPTION_FLAGS = {option.flag: _make_flag_keywords(option) for option in SHARED_OPTIONS}

# The flags that several commands have, each with its arguments for `add_argument`.
_SHARED_FLAGS: dict[str, dict[str, Any]] = {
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
    **_OPTION_FLAGS,
    "--schema": {"metavar": "FILE", "help": "make the answer fit this JSON Schema"},
    "--pages": {"metavar": "RANGE", "help": "of each document, such as 2 or 1-3,7 (default: all)"},
    "--region": {"metavar": "X0,Y0,X1,Y1", "help": "only this box of each file, in the upright original's pixels"},
    "--span": {"metavar": "START,END", "help": "only these seconds of each clip"},
    "--out": {"type": Path, "metavar": "DIR", "help": "write the pictures to this folder"},
    "--json": {"action": "store_true", "help": "print one JSON object a line"},
}
_MODEL_FLAGS = ("--model", "--4bit", "--4bit-method", "--device")
_EXCERPT_FLAGS = ("--pages", "--region", "--span")


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
    """Return a command line's arguments, and the settings with its flags applied. A wrong call exits with status 2.

    Besides the flags' values, the arguments have `command`, and `options`, which is an `Options`.
    """
    parser = argparse.ArgumentParser(
        prog="vlmdemo",
        description="Chat with vision-language models and see how each one cuts up its input.",
        epilog="With no command, vlmdemo serves the page.",
    )
    parser.add_argument("--version", action="version", version=f"vlmdemo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_add_serve, _add_doctor, _add_models, _add_inspect, _add_ask, _add_batch, _add_open, _add_bench):
        add(commands)

    if _lacks_command(argv):
        argv = ["serve", *argv]
    name, *command_argv = argv
    if name not in commands.choices:
        parser.parse_args(argv)  # This prints the help, the version or the error, and exits.
    command = commands.choices[name]
    # parse_intermixed_args lets flags stand between a prompt and its files, but it mishandles "--".
    parse = command.parse_args if "--" in argv else command.parse_intermixed_args
    arguments = parse(command_argv, argparse.Namespace(command=name))
    try:
        _convert_and_check(arguments)
        settings = _load_settings(arguments)
        arguments.options = _collect_options(arguments)
        check_options(arguments.options, settings)
    except UserError as error:
        command.error(str(error))
    return arguments, settings


def _lacks_command(argv: Sequence[str]) -> bool:
    if not argv:
        return True
    return argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")


# The commands.


def _add_command(commands: "_Commands", name: str, summary: str, flags: Sequence[str]) -> argparse.ArgumentParser:
    """Add a command that has these shared flags and `--settings`, and return its parser."""
    # No abbreviations are allowed: a later flag could make one ambiguous, and break a script.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, **_SHARED_FLAGS[flag])
    parser.add_argument("--settings", type=Path, metavar="FILE", help=f"default: {FILE_NAME}, if it is here")
    return parser


def _add_serve(commands: "_Commands") -> None:
    serve = _add_command(commands, "serve", "Serve the page.", _MODEL_FLAGS)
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


def _add_doctor(commands: "_Commands") -> None:
    summary = "Check that this machine can run the models, and describe it for a bug report."
    _add_command(commands, "doctor", summary, ["--model", "--device", "--json"])


def _add_models(commands: "_Commands") -> None:
    summary = "List the models on offer and whether they fit this machine."
    models = _add_command(commands, "models", summary, ["--model", "--device", "--json"])
    models.add_argument(
        "--forget", metavar="SERVER", help="forget a server that was added in the page: its address, or a model's name"
    )


def _add_inspect(commands: "_Commands") -> None:
    summary = "Show how models cut up files, with nothing downloaded. By default, one model of each family."
    flags = ["--model", "--budget", "--frames", "--pruning", *_EXCERPT_FLAGS, "--trim", "--device", "--out", "--json"]
    inspect = _add_command(commands, "inspect", summary, flags)
    inspect.add_argument("files", nargs="+", metavar="FILE")
    inspect.add_argument("--task", choices=TASKS, help="show the budget for this task, or with when, the search's plan")


def _add_ask(commands: "_Commands") -> None:
    flags = [*_MODEL_FLAGS, *_OPTION_FLAGS, "--schema", *_EXCERPT_FLAGS, "--out", "--json"]
    ask = _add_command(commands, "ask", "Ask models about files.", flags)
    ask.add_argument("prompt", nargs="?", metavar="PROMPT", help="an empty one sends the files alone")
    ask.add_argument("files", nargs="*", default=[], metavar="FILE")
    ask.add_argument("--then", action="append", default=[], metavar="PROMPT", help="a follow-up; may be repeated")
    ask.add_argument("--task", choices=TASKS, help="ask in each family's own words; PROMPT then names the object")
    ask.add_argument("--attention", action="append", default=[], metavar="WORD", help="with --out, draw its attention")
    ask.add_argument("--code", choices=("transformers", "openai"), help="print a script that gives the answer")
    ask.add_argument("--code-file", type=Path, metavar="FILE", help="with --code, write the script to this new file")
    ask.add_argument("--html", type=Path, metavar="FILE", help="also write a web page to send, to this new file")
    ask.add_argument("--title", default="", metavar="TEXT", help="with --html: its title (default: the first question)")
    ask.add_argument("--note", default="", metavar="TEXT", help="with --html: a note under its title")
    ask.add_argument("--repeat", type=Path, metavar="SAVED", help="answer a saved conversation's question again")
    ask.add_argument("--turn", type=int, metavar="N", help="with --repeat: which question, from 1 (default: the last)")
    ask.add_argument("--column", type=int, metavar="N", help="with --repeat: which column, from 1 (default: each)")


def _add_batch(commands: "_Commands") -> None:
    """Add the `batch` command and its flags."""
    summary = (
        "Put prompts to every file of a folder, or a table's questions, in several models. Run it again to resume."
    )
    batch = _add_command(commands, "batch", summary, [*_MODEL_FLAGS, *_OPTION_FLAGS, "--schema", "--json"])
    batch.add_argument(
        "source", type=Path, metavar="FOLDER|TABLE", help="CSV, XLSX, JSON or Parquet: file, prompt, expected"
    )
    batch.add_argument(
        "--column",
        action="append",
        default=[],
        dest="columns",
        metavar="'ID,4bit,budget=N'",
        help=f"a model with settings of its own: {list_spec_parts()}; may be repeated",
    )
    batch.add_argument("--prompt", action="append", default=[], dest="prompts", metavar="TEXT", help="may be repeated")
    batch.add_argument("--sweep", action="store_true", help="try each column at three budgets, and in 4-bit too")
    batch.add_argument("--task", choices=TASKS, help="ask in each family's own words; a prompt then names the object")
    batch.add_argument("--metric", choices=METRICS, help="decide by a benchmark's own score")
    batch.add_argument("--limit", type=int, metavar="N", help="ask an even sample of this many questions")
    batch.add_argument("--encoding", metavar="NAME", help="of a table that is not Unicode (default: detected)")
    batch.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="ROLE=HEADING",
        help="the table's column for a role, such as file, prompt, expected, options or boxes; may be repeated",
    )
    batch.add_argument("--files", type=Path, metavar="DIR", help="where the table's files are (default: its folder)")
    batch.add_argument("--label-format", metavar="FORMAT", help="how the true boxes are written, such as xywh/pixels")
    batch.add_argument("--date-order", choices=("dmy", "mdy"), help="whether 09/01/2019 has the day or the month first")
    batch.add_argument("--judge", metavar="ID", help="a model that chooses the better of two answers, and is checked")
    batch.add_argument("--criteria", metavar="TEXT", help="with --judge: what makes an answer better")
    batch.add_argument(
        "--reference", metavar="COLUMN", help="measure agreement with this column, which is added if it is new"
    )
    batch.add_argument("--title", metavar="TEXT", help="your own title for the report; later runs keep it")
    batch.add_argument("--note", metavar="TEXT", help="your own note for the top of the report; later runs keep it")
    batch.add_argument("--out", type=Path, required=True, metavar="DIR", help="for results.jsonl and report.html")


def _add_open(commands: "_Commands") -> None:
    opening = _add_command(commands, "open", "Open a finished batch in the browser, to vote and to grade.", [])
    opening.add_argument("folder", type=Path, metavar="DIR", help="the batch's --out folder")
    opening.add_argument("--port", type=int, metavar="N", help="default: the first free one from 7860")


def _add_bench(commands: "_Commands") -> None:
    summary = "Time vlmdemo against transformers' generate, and its video reader against decord."
    bench = _add_command(commands, "bench", summary, ["--model", "--4bit-method", "--device", "--json"])
    bench.add_argument("--runs", type=int, default=1, metavar="N", help="repeat, and report medians (default: 1)")
    bench.add_argument("--only", action="append", choices=MEASURES, metavar="MEASURE", help="may be repeated")
    bench.add_argument("--peer", type=_parse_url, metavar="URL", help="also measure this OpenAI-compatible server")
    bench.add_argument(
        "--random-weights", action="store_true", help="the default for a catalog model that is not downloaded"
    )


def _parse_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("it must be an address such as http://127.0.0.1:8080/v1")
    return text


# What argparse cannot check. A command's arguments have attributes only for the flags that it takes.


def _convert_and_check(arguments: argparse.Namespace) -> None:
    """Parse the arguments that are still text, in place, and refuse flags that do not go together."""
    if "budget" in arguments:
        arguments.budget = parse_budget(arguments.budget)
    if "schema" in arguments and arguments.schema:
        if arguments.fields:
            raise UserError("--fields and --schema both give the answer's shape. Leave one out.")
        arguments.fields = _read_schema(arguments.schema)  # This option holds either names or a schema's text.
    if "region" in arguments:
        arguments.region = parse_region(arguments.region, arguments.span)  # One `Region` holds both.
    if "port" in arguments and arguments.port is not None and not 1 <= arguments.port <= _MAX_PORT:
        raise UserError(f"--port is {arguments.port}; it must be from 1 to {_MAX_PORT}.")

    if arguments.command == "ask":
        _check_ask(arguments)
    elif arguments.command == "batch":
        # On the command line, a column's text options may be written as @FILE.
        arguments.columns = [Column.parse(spec, _read_text) for spec in arguments.columns]
        if arguments.reference is not None:
            arguments.reference = Column.parse(arguments.reference, _read_text).spec
    elif arguments.command == "serve":
        _check_serve(arguments)
    elif arguments.command == "bench" and arguments.runs < 1:
        raise UserError(f"--runs is {arguments.runs}; it must be at least 1.")

    if "pages" in arguments and arguments.pages is not None:
        arguments.pages = parse_pages(arguments.pages)


def _read_text(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise UserError(f"{file} cannot be read (it is not UTF-8).") from None


def _read_schema(file: str) -> str:
    schema = _read_text(file).strip()
    if not is_schema(schema):
        raise UserError(f"{file} is not a JSON Schema, which begins with {{.")
    return schema


def _check_ask(arguments: argparse.Namespace) -> None:
    """Raise a UserError if the arguments of `ask` contradict each other, or lack something that they need."""
    _check_code_file(arguments)
    _check_html(arguments)
    needs_file = bool(arguments.region or arguments.trim or arguments.closer)
    if arguments.repeat:
        has_other_flags = any([arguments.then, arguments.models, arguments.task, arguments.fields, needs_file])
        if arguments.prompt is not None or has_other_flags or arguments.box_format:
            raise UserError("--repeat takes the question, the model and its settings from the saved file.")
        return
    if arguments.turn is not None or arguments.column is not None:
        raise UserError("--turn and --column go with --repeat.")
    if arguments.code and len(arguments.models) > 1 and not arguments.json:
        raise UserError("--code prints one script. Name one model, or add --json.")
    if arguments.task == "markdown":
        _take_prompt_as_file(arguments)
    if arguments.task == "when":
        _check_search(arguments)
    if arguments.prompt is None:
        raise UserError("PROMPT is missing.")
    is_first_question_empty = not arguments.prompt.strip() and not arguments.files
    if is_first_question_empty or any(not follow_up.strip() for follow_up in arguments.then):
        raise UserError("There is nothing to ask: a prompt is empty and has no file.")
    if _is_file_name(arguments.prompt):
        raise UserError(f'The prompt comes first, and {arguments.prompt} is a file. To send it alone, give "".')
    if needs_file and not arguments.files:
        raise UserError("--region, --span, --trim and --closer work on a file, and none is given.")
    if arguments.attention and not (arguments.out and arguments.files):
        raise UserError("--attention draws on a file and writes a picture, so it needs a FILE and --out.")
    if arguments.task in TASKS_WITH_OBJECT and not arguments.prompt.strip():
        raise UserError(f"--task {arguments.task} needs an object. Give it as the prompt, such as: mugs")


def _check_search(arguments: argparse.Namespace) -> None:
    for flag, lacking in (("closer", "closer look"), ("attention", "attention map"), ("code", "script")):
        if getattr(arguments, flag):
            raise make_search_refusal(f"{lacking}. Leave out --{flag}")


def _take_prompt_as_file(arguments: argparse.Namespace) -> None:
    """Let a conversion leave its prompt out, as in `vlmdemo ask --task markdown doc.pdf`."""
    prompt = arguments.prompt
    if prompt and (_is_file_name(prompt) or not arguments.files):
        arguments.files = [prompt, *arguments.files]
        arguments.prompt = ""
    if not arguments.files:
        raise UserError("--task markdown needs a FILE: a document or a picture.")


def _check_code_file(arguments: argparse.Namespace) -> None:
    if not arguments.code_file:
        return
    if not arguments.code:
        raise UserError("--code-file goes with --code transformers or --code openai.")
    if len(arguments.models) > 1:
        raise UserError("--code-file holds one script. Name one model.")
    if os.path.lexists(arguments.code_file):
        raise UserError(f"{arguments.code_file} exists already. Give --code-file a new name, or delete that file.")


def _check_html(arguments: argparse.Namespace) -> None:
    if not arguments.html:
        if arguments.title or arguments.note:
            raise UserError("--title and --note go with --html.")
        return
    html = arguments.html.expanduser().resolve()
    for flag, other in (("--code-file", arguments.code_file), ("--out", arguments.out)):
        if other and other.resolve().is_relative_to(html):
            raise UserError(f"--html and {flag} both name {arguments.html}. Give each a place of its own.")


def _is_file_name(prompt: str) -> bool:
    """Tell whether a prompt names an existing file that has a suffix.

    This uses `os.path`, which never raises, where `pathlib` would for a prompt that is too long to be a path.
    """
    _, suffix = os.path.splitext(prompt)  # noqa: PTH122
    return bool(suffix) and os.path.isfile(prompt)  # noqa: PTH113


def _check_serve(arguments: argparse.Namespace) -> None:
    if arguments.share and arguments.root_path:
        raise UserError("--share gives a link of its own, which has no sub-path. Leave out --root-path.")


def _load_settings(arguments: argparse.Namespace) -> Settings:
    """Return the settings, with the flags' values in place of those from the file and the environment."""
    flags = vars(arguments)
    root_path = flags.get("root_path")
    return load_settings(
        arguments.settings,
        host=flags.get("host"),
        port=flags.get("port"),
        share=flags.get("share"),
        public=flags.get("public"),
        root_path=None if root_path is None else _normalize_root_path(root_path),
        models=tuple(flags.get("models", ())),
        four_bit=flags.get("four_bit"),
        four_bit_method=flags.get("four_bit_method"),
        device=None if flags.get("device") is None else parse_setting("device", arguments.device, "--device"),
    )


def _normalize_root_path(root_path: str) -> str:
    """Return the path with a slash at its start and none at its end. The root itself is the empty string."""
    if not _ROOT_PATH.fullmatch(root_path):
        raise UserError(f"--root-path is {root_path!r}; it must be a path such as /vlm, with no host.")
    segments = root_path.strip("/")
    return f"/{segments}" if segments else ""


def _collect_options(arguments: argparse.Namespace) -> Options:
    values = {option.name: getattr(arguments, option.name) for option in SHARED_OPTIONS if option.name in arguments}
    return Options(**values)
