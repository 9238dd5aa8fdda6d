"""Time and peak memory of the commands on very large inputs, and on those past a limit.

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
from pathlib import Path
from typing import Any

import av
import openpyxl
from PIL import Image

from scripts.soak import memory_mb
from tests import tiny
from tests.cli.test_inputs import PAST_A_LIMIT, capped
from tests.support import CAT
from vlmdemo.bench.video import write_clip

_PIECE_S = 10


def run(*arguments: object, **options: Any) -> dict[str, Any]:
    command, peak, began = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"], 0.0, time.monotonic()
    with tempfile.TemporaryFile("w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL, **options) as process:
            while process.poll() is None:
                peak = max(peak, memory_mb(process.pid))
                time.sleep(0.05)
        out.seek(0)
        last = json.loads(["{}", *out][-1])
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


if __name__ == "__main__":
    main()
