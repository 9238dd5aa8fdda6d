"""Measure our CPU time for a served batch's cell and for a stream through /v1, and what a server's restart loses.

Usage: python -m scripts.check_served_batch [cpu] [stream] [restart] [--runs N] [--against FOLDER]

A stand-in server answers in a process of its own, so that neither a model nor the server is counted. FOLDER holds
another version of this project, which is measured in turn with this one.

The batch's photos are JPEG files that are sent as they are. One that must be turned, resized or converted costs more,
and is not measured.
"""

import argparse
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median

import openai
import psutil
from PIL import Image

from tests.fake_server import FakeServer

PROJECT = Path(__file__).parents[1]
PHOTO = PROJECT / "assets" / "examples" / "coffee.png"
PICTURE_SIZES = [(320, 240), (640, 480), (1024, 768), (2048, 1536)]
WARM_UP_CELLS = 16
BATCH_CELLS = 100
ANSWER_TOKENS = 20
STREAM_CHUNKS = [4000, 16_000]
START_TIMEOUT_S = 120
POLL_S = 0.05
RESTART_CELLS = 80
RESTART_S = 10
RESTART_TOKEN_PAUSE_S = 0.05

# This runs commands of the project in the working folder. It pauses after each, so that its CPU time can be read.
RUN_COMMANDS = """
import json, sys
from vlmdemo.cli import main
for arguments in json.loads(sys.argv[1]):
    main(arguments)
    print("Ended", flush=True)
    sys.stdin.readline()
"""

Figures = Sequence[float]


def serve(port: int, pause_s: float, token_count: int) -> None:
    server = FakeServer(port)
    server.script = [{"content": f"word{index} "} for index in range(token_count)]
    server.prompt_tokens = 500
    server.pause_s = pause_s
    threading.Event().wait()


def start_server(port: int, pause_s: float = 0, token_count: int = ANSWER_TOKENS) -> BaseProcess:
    process = multiprocessing.Process(target=serve, args=(port, pause_s, token_count), daemon=True)
    process.start()
    return process


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_photos(folder: Path, size: tuple[int, int], count: int) -> None:
    """Write this many distinct JPEG photos to the folder."""
    photo = Image.open(PHOTO).convert("RGB")
    for index in range(count):
        box = (index % 16, index // 16, photo.width, photo.height)
        photo.resize(size, box=box).save(folder / f"{index}.jpg", quality=90)


def make_arguments(folder: Path, port: int, *arguments: str) -> list[str]:
    """Write a settings file for the stand-in to the folder, and return a command's arguments that name it."""
    settings = folder / "settings.toml"
    settings.write_text(
        f"data_dir = {json.dumps(str(folder / 'data'))}\nmax_answer_tokens = {max(STREAM_CHUNKS)}\n"
        f'[[models]]\nid = "served"\nurl = "http://127.0.0.1:{port}/v1"\n'
    )
    return [*arguments, f"--settings={settings}", "--device=cpu", "--model=served"]


def make_batch_arguments(folder: Path, port: int, photos: Path, cell_count: int, out: str = "out") -> list[str]:
    flags = ["--prompt=What is this?", f"--limit={cell_count}", f"--out={folder / out}"]
    return make_arguments(folder, port, "batch", str(photos), *flags)


def start_commands(project: Path, commands: list[list[str]]) -> psutil.Popen:
    """Start a process that runs these commands. A line on its standard input lets it go on to the next."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return psutil.Popen([sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)], cwd=project, text=True, **pipes)


def wait_for_end(process: psutil.Popen) -> None:
    """Wait until the process has ended its current command."""
    if "Ended\n" not in process.stdout:
        raise RuntimeError("The command crashed.")


def read_results(folder: Path) -> list[str]:
    """Return the whole lines that a batch has written so far."""
    results = folder / "out" / "results.jsonl"
    return results.read_text().split("\n")[:-1] if results.exists() else []


def count_answers(folder: Path) -> int:
    """Return how many of a batch's cells have the stand-in's whole answer."""
    return sum(len(json.loads(line).get("text", "").split()) == ANSWER_TOKENS for line in read_results(folder))


def read_cpu_s(process: psutil.Process) -> float:
    """Return the CPU time of a process and its workers, whether those have ended or not."""
    return sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(recursive=True)])


def measure_cell_cpu_ms(project: Path, port: int, photos: Path) -> Figures:
    """Return a batch's CPU time for each cell, up to its last answer and with its report.

    A small batch runs first in the same process, and pays for the imports and for starting the workers.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = [
            make_batch_arguments(folder, port, photos, WARM_UP_CELLS, out="warm-up"),
            make_batch_arguments(folder, port, photos, BATCH_CELLS),
        ]
        with start_commands(project, commands) as batches:
            wait_for_end(batches)
            before_s = read_cpu_s(batches)
            print(file=batches.stdin, flush=True)
            while len(read_results(folder)) < BATCH_CELLS and batches.poll() is None:
                time.sleep(POLL_S)
            answered_s = read_cpu_s(batches)
            wait_for_end(batches)
            ended_s = read_cpu_s(batches)
        if count_answers(folder) != BATCH_CELLS:
            raise RuntimeError("Some cells failed.")
    return [1000 * (cpu_s - before_s) / BATCH_CELLS for cpu_s in (answered_s, ended_s)]


def measure_stream_cpu_s(project: Path, port: int, chunk_count: int) -> Figures:
    """Start the page, and return its CPU time for passing one answer on from the stand-in through /v1."""
    page_port = find_free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{page_port}/v1", api_key="none", max_retries=0)
    ask = partial(client.chat.completions.create, model="served", messages=[{"role": "user", "content": "Hi"}])
    with tempfile.TemporaryDirectory() as name:
        page = start_commands(project, [make_arguments(Path(name), port, "serve", f"--port={page_port}")])
        try:
            wait_until_serving(client)
            ask(stop="word9")  # The first answer pays for imports.
            before_s = read_cpu_s(page)
            chunks = ask(max_tokens=chunk_count, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            spent_s = read_cpu_s(page) - before_s
        finally:
            page.kill()
            page.wait()
    if len(text.split()) != chunk_count:
        raise RuntimeError(f"Only {len(text.split())} of {chunk_count} words came.")
    return [spent_s]


def wait_until_serving(client: openai.OpenAI) -> None:
    for _ in range(START_TIMEOUT_S):
        try:
            client.models.list()
            return
        except openai.APIError:
            time.sleep(1)
    raise RuntimeError("The page did not start.")


def print_medians(label: str, measure: Callable[[Path], Figures], projects: Sequence[Path], runs: int) -> None:
    """Measure the projects in turn, so that a busy moment hits them alike, and print a median for each."""
    rounds = [[measure(project) for project in projects] for _ in range(runs)]
    medians = []
    for project_runs in zip(*rounds, strict=True):
        medians.append(" / ".join(f"{median(values):.1f}" for values in zip(*project_runs, strict=True)))
    print(f"{label}: {' against '.join(medians)}", flush=True)


def check_cpu(projects: Sequence[Path], runs: int) -> None:
    port = find_free_port()
    server = start_server(port)
    for width, height in PICTURE_SIZES:
        with tempfile.TemporaryDirectory() as name:
            write_photos(Path(name), (width, height), BATCH_CELLS)
            measure = partial(measure_cell_cpu_ms, port=port, photos=Path(name))
            print_medians(
                f"CPU ms for a cell of {width} x {height}, without / with the report", measure, projects, runs
            )
    server.kill()


def check_stream(projects: Sequence[Path], runs: int) -> None:
    for chunk_count in STREAM_CHUNKS:
        port = find_free_port()
        server = start_server(port, token_count=chunk_count)
        measure = partial(measure_stream_cpu_s, port=port, chunk_count=chunk_count)
        print_medians(f"CPU seconds for {chunk_count:,} chunks through /v1", measure, projects, runs)
        server.kill()


def count_failures_in_restart(project: Path, photos: Path) -> Figures:
    """Kill the server in the middle of a batch, start it again, and count the cells that have no whole answer."""
    port = find_free_port()
    server = start_server(port, RESTART_TOKEN_PAUSE_S)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with start_commands(project, [make_batch_arguments(folder, port, photos, RESTART_CELLS)]) as batch:
            while batch.poll() is None and count_answers(folder) < RESTART_CELLS // 4:
                time.sleep(POLL_S)
            server.kill()
            time.sleep(RESTART_S)
            server = start_server(port, RESTART_TOKEN_PAUSE_S)
            wait_for_end(batch)
        server.kill()
        return [RESTART_CELLS - count_answers(folder)]


def check_restart(projects: Sequence[Path], runs: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name), PICTURE_SIZES[0], RESTART_CELLS)
        measure = partial(count_failures_in_restart, photos=Path(name))
        print_medians(f"Failed cells of {RESTART_CELLS} in a restart of {RESTART_S} s", measure, projects, runs)


def main() -> None:
    checks = {"cpu": check_cpu, "stream": check_stream, "restart": check_restart}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(checks)}; by default all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.checks) - checks.keys():
        parser.error(f"There is no check called {', '.join(sorted(unknown_names))}.")
    projects = [PROJECT, arguments.against] if arguments.against else [PROJECT]
    for name in arguments.checks or checks:
        checks[name](projects, arguments.runs)


if __name__ == "__main__":
    main()
