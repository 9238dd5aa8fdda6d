"""Measure a batch on a model server: our CPU time for each cell, and the cells that fail when the server restarts.

Usage: python -m scripts.check_served_batch [cpu] [restart]

A stand-in server answers in a process of its own, so that neither a model nor the server is counted.
"""

import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median

from PIL import Image

from tests.fake_server import FakeServer

PHOTO = Path(__file__).parents[1] / "assets" / "examples" / "coffee.png"
PICTURE_SIZES = [(320, 240), (640, 480), (1024, 768), (2048, 1536)]
SMALL_BATCH_CELLS = 20
LARGE_BATCH_CELLS = 220
ANSWER_TOKENS = 20
RUNS = 3
RESTART_CELLS = 80
RESTART_S = 10
RESTART_TOKEN_PAUSE_S = 0.05

# This runs the command, and then prints the CPU time of its process and of the workers that are still there.
TIMED_COMMAND = """
import sys, psutil
from vlmdemo.cli import main
main(sys.argv[1:])
processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
print(sum(sum(process.cpu_times()[:4]) for process in processes))
"""


def serve(port: int, pause_s: float) -> None:
    server = FakeServer(port)
    server.script = [{"content": f"word{index} "} for index in range(ANSWER_TOKENS)]
    server.prompt_tokens = 500
    server.pause_s = pause_s
    threading.Event().wait()


def start_server(port: int, pause_s: float = 0) -> BaseProcess:
    process = multiprocessing.Process(target=serve, args=(port, pause_s), daemon=True)
    process.start()
    return process


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def make_command(folder: Path, port: int, cell_count: int, size: tuple[int, int]) -> list[str]:
    """Write distinct JPEG photos and a settings file to the folder, and return the command that asks about them."""
    (folder / "photos").mkdir()
    photo = Image.open(PHOTO).convert("RGB")
    for index in range(cell_count):
        box = (index % 16, index // 16, photo.width, photo.height)
        photo.resize(size, box=box).save(folder / "photos" / f"{index}.jpg", quality=90)
    settings = folder / "settings.toml"
    settings.write_text(f'[[models]]\nid = "served"\nurl = "http://127.0.0.1:{port}/v1"\n')
    flags = [f"--settings={settings}", "--device=cpu", "--model=served", "--prompt=What is this?"]
    return [sys.executable, "-c", TIMED_COMMAND, "batch", str(folder / "photos"), *flags, f"--out={folder / 'out'}"]


def count_answers(folder: Path) -> int:
    """Return how many of a batch's cells have the stand-in's whole answer."""
    results = folder / "out" / "results.jsonl"
    lines = results.read_text().split("\n")[:-1] if results.exists() else []
    return sum(len(json.loads(line).get("text", "").split()) == ANSWER_TOKENS for line in lines)


def measure_batch_cpu_s(port: int, cell_count: int, size: tuple[int, int]) -> float:
    with tempfile.TemporaryDirectory() as name:
        command = make_command(Path(name), port, cell_count, size)
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if count_answers(Path(name)) != cell_count:
            raise RuntimeError(f"Some cells failed:\n{output}")
    return float(output.split()[-1])


def measure_cell_cpu_ms(port: int, size: tuple[int, int]) -> float:
    """Return what a cell adds to a batch's CPU time, which leaves out the cost of starting."""
    small_s = measure_batch_cpu_s(port, SMALL_BATCH_CELLS, size)
    large_s = measure_batch_cpu_s(port, LARGE_BATCH_CELLS, size)
    return 1000 * (large_s - small_s) / (LARGE_BATCH_CELLS - SMALL_BATCH_CELLS)


def check_cpu(sizes: Sequence[tuple[int, int]] = PICTURE_SIZES, runs: int = RUNS) -> None:
    port = find_free_port()
    server = start_server(port)
    for width, height in sizes:
        cell_ms = median(measure_cell_cpu_ms(port, (width, height)) for _ in range(runs))
        print(f"{width} x {height}: {cell_ms:.1f} ms of CPU for each cell", flush=True)
    server.kill()


def check_restart() -> None:
    """Kill the server in the middle of a batch, start it again, and count the cells that have no whole answer."""
    port = find_free_port()
    server = start_server(port, RESTART_TOKEN_PAUSE_S)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = make_command(folder, port, RESTART_CELLS, PICTURE_SIZES[0])
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as batch:
            while batch.poll() is None and count_answers(folder) < RESTART_CELLS // 4:
                time.sleep(0.1)
            server.kill()
            time.sleep(RESTART_S)
            server = start_server(port, RESTART_TOKEN_PAUSE_S)
        failed_count = RESTART_CELLS - count_answers(folder)
    server.kill()
    print(f"A restart of {RESTART_S} s: {failed_count} of {RESTART_CELLS} cells failed")


def main() -> None:
    checks = sys.argv[1:] or ["cpu", "restart"]
    if "cpu" in checks:
        check_cpu()
    if "restart" in checks:
        check_restart()


if __name__ == "__main__":
    main()
