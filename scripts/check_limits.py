"""Time and peak memory of the commands on very large inputs and on those past a limit, and of a full history.

Each family answers with a tiny random model at its released processor settings, so that the figures are those of
the input and not of the weights. Usage: python -m scripts.check_limits [--budget auto]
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
from typing import Any

import av
import openpyxl
from PIL import Image

from scripts.make_batch_example import page
from scripts.soak import memory_mb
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

_PIECE_S, _CHATS, _INVOICES = 10, 5000, 1000


def run(*arguments: object, **options: Any) -> dict[str, Any]:
    command, peak, began = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"], 0.0, time.monotonic()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=out, stderr=errors, **options) as process:
            while process.poll() is None:
                peak = max(peak, memory_mb(process.pid))
                time.sleep(0.05)
        out.seek(0)
        errors.seek(0)
        last = json.loads(lines[-1]) if (lines := list(out)) else {"error": ["", *errors][-1].strip()}
    found = {name: last[name] for name in ("error", "visual_tokens", "prompt_tokens") if name in last}
    return {"seconds": round(time.monotonic() - began, 1), "peak_mb": round(peak)} | found


def repeat_clip(piece: Path, path: Path, seconds: int) -> Path:
    """With no encoding, which would take longer than the clip."""
    with av.open(piece) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for number in range(seconds // _PIECE_S):
            source.seek(0)
            for packet in (each for each in source.demux(video=0) if each.size):
                shift = round(number * _PIECE_S / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                target.mux(packet)
    return path


def hard_documents(folder: Path) -> dict[str, list[object]]:
    """Commands on small files that unpack to much. Each ends before any model is loaded."""
    book = openpyxl.Workbook()
    book.active.append(["file", "prompt"])
    book.active.append(["a.png", "What?"])
    book.save(plain := folder / "plain.xlsx")
    book.active.merged_cells.add("D1:G1048576")
    book.save(folder / "merged.xlsx")
    rows = (f'<row r="{at}">' + "".join(f'<c r="{c}{at}" s="0"/>' for c in "ABC") + "</row>" for at in range(3, 2**20))
    blanks = "".join(rows).encode() + b"</sheetData>"
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(folder / "blank.xlsx", "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"</sheetData>", blanks))
    with zipfile.ZipFile(folder / "large.vlmdemo", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversation.json", b"[0]," * 60_000_000)
        archive.writestr("padding", os.urandom(10**6))
    (folder / "large.json").write_text(json.dumps({"properties": {f"field {at}": {} for at in range(10**5)}}))
    tables = {
        name: ["batch", folder / name, f"--out={folder / name}.out"]
        for name in ("plain.xlsx", "merged.xlsx", "blank.xlsx")
    }
    return tables | {
        "large.vlmdemo": ["ask", "--repeat", folder / "large.vlmdemo"],
        "large.json": ["ask", "What?", "--schema", folder / "large.json"],
    }


def full_history(folder: Path) -> dict[str, float]:
    """The seconds that each use of a history takes, when it holds many chats."""

    def start(**more: Any) -> History:
        return History(
            Settings(data_dir=str(folder), **more), folder, lambda _, digest: folder / digest, resolve_if_known
        )

    def chat(history: History, *files: Path) -> str:
        history.save(item := Item("chat", "", asked(*files) if files else talked))
        assert not item.save_problem
        return item.id

    def asked(*files: Path) -> Conversation:
        return talk(conversation_of(QWEN), ScriptedEngine("A cat sits on a mat. " * 30), user("What?", *files))

    history, talked = start(), asked()
    *_, last = (chat(history) for _ in range(_CHATS))
    full = start()
    uses: dict[str, Callable[[], object]] = {
        "start": start,
        "search": lambda: full.list_summaries("", "cat mat"),
        "open": lambda: full.get(last, ""),
        "save": lambda: chat(full),
        "save a picture": lambda: chat(full, CAT),
    }
    return {name: round(timeit(use, number=1), 3) for name, use in uses.items()}


def large_batch(folder: Path, *flags: str) -> dict[str, Any]:
    (files := folder / "invoices").mkdir()
    for number in range(_INVOICES):
        page((1000, 1300), [(f"Invoice number: {number}", "")], 30).save(files / f"{number}.png")
    line = run("batch", files, "--prompt=What is the number?", f"--out={folder / 'results'}", *flags)
    cells = len((folder / "results/results.jsonl").read_bytes().splitlines())
    return line | {"cells": cells, "report_mb": round((folder / "results/report.html").stat().st_size / 1e6, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="auto")
    usual = f"--budget={parser.parse_args().budget}", "--max-new-tokens=4", "--device=cpu"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, (write, _) in PAST_A_LIMIT.items():
            write(folder / file)
            print(json.dumps({"input": file} | run("ask", "What?", folder / file, preexec_fn=capped)), flush=True)
        for file, words in hard_documents(folder).items():
            print(json.dumps({"input": file} | run(*words)), flush=True)
        print(json.dumps({"input": f"{_CHATS} chats"} | full_history(folder / "data")), flush=True)
        Image.open(CAT).convert("RGB").resize((12_000, 9000)).save(photo := folder / "108mp.jpg")
        write_clip(piece := folder / "piece.mp4", _PIECE_S, (1920, 1080))
        clips = [repeat_clip(piece, folder / f"{minutes}min.mp4", 60 * minutes) for minutes in (6, 60)]
        inputs = {path.name: [path] for path in (CAT, photo, *clips)}
        inputs |= {f"{turns} turns": [CAT, *["--then=And what else?"] * (turns - 1)] for turns in (10, 100)}
        for family in tiny.FAMILIES:
            model = tiny.build(family, folder / family)
            for title, words in inputs.items():
                line = run("ask", "What?", *words, f"--model={model}", *usual)
                print(json.dumps({"input": title, "family": family} | line), flush=True)
        models = (f"--model={folder / family}" for family in ("qwen3_vl", "idefics3"))
        print(json.dumps({"input": f"{_INVOICES} invoices"} | large_batch(folder, *models, *usual)))


if __name__ == "__main__":
    main()
