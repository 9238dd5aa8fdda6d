"""Measure the commands' time and peak memory on very large inputs and on those past a limit, and time a full history.

Usage: python -m scripts.check_limits [--budget auto]

Each family answers with a tiny random model at its released processor settings, so that the figures are those of
the input and not of the weights.

Time and memory are those of the whole command, with its decoders and with Python's start.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import IO, Any

import av
import openpyxl
from PIL import Image

from scripts.make_batch_example import Line, draw_page
from scripts.soak import measure_memory_mb
from tests import tiny
from tests.cli.test_inputs import PAST_A_LIMIT, capped
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, talk, user
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item
from vlmdemo.cli.bench.video import write_clip
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve_if_known

SHORT_CLIP_S = 10  # The long clips repeat a clip of this length.
CHAT_COUNT = 5000
INVOICE_COUNT = 1000
MAX_SHEET_ROWS = 2**20

Figures = dict[str, Any]


def print_figures(title: str, figures: Figures) -> None:
    print(json.dumps({"input": title} | figures), flush=True)


def read_outcome(stdout: IO[str], stderr: IO[str]) -> dict[str, Any]:
    """Return a command's last line of JSON. If it printed none, return its last line on stderr as `error`."""
    stdout.seek(0)
    lines = stdout.readlines()
    if lines:
        return json.loads(lines[-1])
    stderr.seek(0)
    error_lines = stderr.readlines()
    return {"error": error_lines[-1].strip() if error_lines else ""}


def measure_command(*arguments: object, **popen_options: Any) -> Figures:
    """Run vlmdemo, and return its time and peak memory, with its error or its token counts."""
    command = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"]
    peak_mb = 0.0
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with subprocess.Popen(command, stdout=stdout, stderr=stderr, **popen_options) as process:
            while process.poll() is None:
                peak_mb = max(peak_mb, measure_memory_mb(process.pid))
                time.sleep(0.05)
        outcome = read_outcome(stdout, stderr)
    details = {name: outcome[name] for name in ("error", "visual_tokens", "prompt_tokens") if name in outcome}
    return {"seconds": round(time.monotonic() - start, 1), "peak_mb": round(peak_mb)} | details


def measure_refusals(folder: Path) -> None:
    """Ask about each file that is past a limit, under a cap on memory and CPU time."""
    for name, (write_file, _) in PAST_A_LIMIT.items():
        write_file(folder / name)
        print_figures(name, measure_command("ask", "What?", folder / name, preexec_fn=capped))


def write_workbooks(folder: Path) -> list[Path]:
    """Write a table of one question three times: plain, with whole columns merged, and with columns of blank cells."""
    plain_path = folder / "plain.xlsx"
    workbook = openpyxl.Workbook()
    sheet = workbook.worksheets[0]
    sheet.append(["file", "prompt"])
    sheet.append(["a.png", "What?"])
    workbook.save(plain_path)

    merged_path = folder / "merged.xlsx"
    sheet.merged_cells.add(f"D1:G{MAX_SHEET_ROWS}")
    workbook.save(merged_path)

    blank_path = folder / "blank.xlsx"
    blank_rows = []
    for row in range(3, MAX_SHEET_ROWS):
        cells = "".join(f'<c r="{column}{row}" s="0"/>' for column in "ABC")
        blank_rows.append(f'<row r="{row}">{cells}</row>')
    end_tag = b"</sheetData>"
    new_ending = "".join(blank_rows).encode() + end_tag
    with zipfile.ZipFile(plain_path) as source, zipfile.ZipFile(blank_path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(end_tag, new_ending))
    return [plain_path, merged_path, blank_path]


def measure_hard_documents(folder: Path) -> None:
    """Run commands on small files that unpack to much. Each command ends before any model is loaded."""
    for workbook in write_workbooks(folder):
        print_figures(workbook.name, measure_command("batch", workbook, f"--out={workbook}.out"))

    saved_chat = folder / "large.vlmdemo"
    with zipfile.ZipFile(saved_chat, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversation.json", b"[0]," * 60_000_000)
        archive.writestr("padding", os.urandom(10**6))
    print_figures(saved_chat.name, measure_command("ask", "--repeat", saved_chat))

    schema = folder / "large.json"
    properties: dict[str, object] = {f"field {index}": {} for index in range(10**5)}
    schema.write_text(json.dumps({"properties": properties}))
    print_figures(schema.name, measure_command("ask", "What?", "--schema", schema))


def make_conversation(*files: Path) -> Conversation:
    """Return a conversation of one question about the files, with a scripted answer."""
    engine = ScriptedEngine("A cat sits on a mat. " * 30)
    return talk(conversation_of(QWEN), engine, user("What?", *files))


def open_history(data_folder: Path) -> History:
    return History(
        Settings(data_dir=str(data_folder)),
        scratch_folder=data_folder,
        get_restore_folder=lambda _owner, digest: data_folder / digest,
        find_checkpoint=resolve_if_known,
    )


def save_chat(history: History, conversation: Conversation) -> str:
    """Save the conversation as a new item, and return the item's id."""
    item = Item(kind="chat", owner="", conversation=conversation)
    history.save(item)
    assert not item.save_problem
    return item.id


def measure_full_history(data_folder: Path) -> None:
    """Print the seconds that each use of a history takes, when it holds many chats."""
    first_history = open_history(data_folder)
    conversation = make_conversation()
    item_ids = [save_chat(first_history, conversation) for _ in range(CHAT_COUNT)]

    history = open_history(data_folder)  # Unlike the first, this one has none of the chats in memory.
    uses: dict[str, Callable[[], object]] = {
        "start": lambda: open_history(data_folder),
        "search": lambda: history.list_summaries(owner="", query="cat mat"),
        "open": lambda: history.get(item_ids[-1], owner=""),
        "save": lambda: save_chat(history, conversation),
        "save a picture": lambda: save_chat(history, make_conversation(CAT)),
    }
    seconds_by_use = {name: round(timeit(use, number=1), 3) for name, use in uses.items()}
    print_figures(f"{CHAT_COUNT} chats", seconds_by_use)


def repeat_clip(short_clip: Path, path: Path, duration_s: int) -> None:
    """Write a long clip by copying a short one's packets, since encoding would take longer than the clip lasts."""
    with av.open(short_clip) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for repeat in range(duration_s // SHORT_CLIP_S):
            source.seek(0)
            for packet in source.demux(video=0):
                if not packet.size:  # An empty packet marks the end of the stream.
                    continue
                shift = round(repeat * SHORT_CLIP_S / packet.time_base)
                packet.pts += shift
                packet.dts += shift
                packet.stream = stream
                target.mux(packet)


def write_large_inputs(folder: Path) -> dict[str, list[object]]:
    """Write a huge photo and long clips. Return the arguments of `ask` for these and for long chats, by title."""
    photo = folder / "108mp.jpg"
    Image.open(CAT).convert("RGB").resize((12_000, 9000)).save(photo)
    inputs: dict[str, list[object]] = {CAT.name: [CAT], photo.name: [photo]}

    short_clip = folder / "piece.mp4"
    write_clip(short_clip, SHORT_CLIP_S, size=(1920, 1080))
    for minutes in (6, 60):
        clip = folder / f"{minutes}min.mp4"
        repeat_clip(short_clip, clip, duration_s=60 * minutes)
        inputs[clip.name] = [clip]

    for turn_count in (10, 100):
        follow_ups = ["--then=And what else?"] * (turn_count - 1)
        inputs[f"{turn_count} turns"] = [CAT, *follow_ups]
    return inputs


def measure_large_inputs(folder: Path, flags: list[str]) -> dict[str, Path]:
    """Ask a tiny model of each family about each large input. Return the models' folders, by family."""
    inputs = write_large_inputs(folder)
    models = {}
    for family in tiny.FAMILIES:
        models[family] = tiny.build(family, folder / family)
        for title, arguments in inputs.items():
            figures = measure_command("ask", "What?", *arguments, f"--model={models[family]}", *flags)
            print_figures(title, {"family": family} | figures)
    return models


def measure_large_batch(folder: Path, models: list[Path], flags: list[str]) -> None:
    invoices = folder / "invoices"
    invoices.mkdir()
    for number in range(INVOICE_COUNT):
        page = draw_page((1000, 1300), [Line(f"Invoice number: {number}")], font_size=30)
        page.save(invoices / f"{number}.png")

    out = folder / "results"
    model_flags = [f"--model={model}" for model in models]
    figures = measure_command("batch", invoices, "--prompt=What is the number?", f"--out={out}", *model_flags, *flags)
    figures["cells"] = len((out / "results.jsonl").read_bytes().splitlines())
    figures["report_mb"] = round((out / "report.html").stat().st_size / 1e6, 1)
    print_figures(f"{INVOICE_COUNT} invoices", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="auto")
    arguments = parser.parse_args()
    flags = [f"--budget={arguments.budget}", "--max-new-tokens=4", "--device=cpu"]

    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        measure_refusals(folder)
        measure_hard_documents(folder)
        measure_full_history(folder / "data")
        models = measure_large_inputs(folder, flags)
        measure_large_batch(folder, [models["qwen3_vl"], models["idefics3"]], flags)


if __name__ == "__main__":
    main()
