"""Crowd the real server on loopback, and switch its models back and forth. Exits with 1 if anything went wrong.

Usage: python -m scripts.soak [--clients 16] [--requests 500] [--rounds 20] [--model A --model B]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image, ImageDraw, ImageFont

from tests.serving import Address, serving
from tests.support import DATA, SMOLVLM, SMOLVLM2
from vlmdemo.engine.local.sizes import add_working_room

HANG_S = 300
GROWTH = 0.05  # the most, for memory to count as level
KINDS = {"answer": 10, "follow_up": 2, "compare": 1, "inspect": 2, "stop": 2, "disconnect": 1, "bad_file": 2}  # weights
BAD = [DATA / "inputs" / name for name in ("cut_short.mp4", "login_page.jpg", "empty.png", "audio_only.mp4")]
QUESTION, LONG = "What number is written?", "Tell a very long story about this number."

Variant = tuple[str, bool]  # a model, and whether it is in 4-bit


class Visitor:
    """Has a number of its own on a sign of its own size, so that another's answer cannot pass for its."""

    def __init__(self, address: Address, seed: int, folder: Path, variants: list[Variant]) -> None:
        self.address, self.random, self.variants = address, random.Random(seed), variants
        self.client = Client(address, verbose=False, analytics_enabled=False)
        self.width, self.expected = 400 + seed, dict[tuple[str, Variant], list[int]]()
        sign, font = Image.new("RGB", (self.width, 300), "white"), ImageFont.load_default(120)
        ImageDraw.Draw(sign).text((200, 150), str(self.random.randrange(1000, 10_000)), "black", font, anchor="mm")
        sign.save(path := folder / f"{seed}.png")
        self.path, self.files = path, [handle_file(path)]

    def submit(self, prompt: str, variant: Variant, length: int = 12, **others: Any) -> Any:
        settings = {"model": variant[0], "four_bit": variant[1], "budget": "64", "max_new_tokens": length}
        return self.client.submit(prompt, **{"files": self.files} | others, **settings, api_name="/chat")

    def check(self, kind: str, variant: Variant, answer: dict[str, Any]) -> None:
        """The first of each is asked of a quiet server, and is what all later ones must equal."""
        if answer["token_ids"] != self.expected.setdefault((kind, variant), answer["token_ids"]):
            raise AssertionError(f"a wrong answer from {variant}: {answer['text']!r}")

    def answer(self, variant: Variant) -> None:
        self.check("answer", variant, self.submit(QUESTION, variant).result(HANG_S))

    def follow_up(self, variant: Variant) -> None:
        history = [{"role": "user", "text": "Look.", "files": self.files}, {"role": "assistant", "text": "Yes."}]
        self.check("follow_up", variant, self.submit(QUESTION, variant, files=[], history=history).result(HANG_S))

    def compare(self, _: Variant) -> None:
        pair = self.random.sample(self.variants, 2)
        columns = [model + ",budget=64" + (",4bit" if four_bit else "") for model, four_bit in pair]
        job = self.client.submit(QUESTION, columns, self.files, max_new_tokens=12, api_name="/compare")
        for variant, line in zip(pair, job.result(HANG_S), strict=True):
            self.check("answer", variant, line)

    def inspect(self, _: Variant) -> None:
        lines = self.client.submit(*self.files, api_name="/inspect").result(HANG_S)
        assert {line["width"] for line in lines} == {self.width}, "another's picture"

    def stop(self, variant: Variant) -> None:
        """While it waits or, if so drawn, once it speaks."""
        job, wanted, began = self.submit(LONG, variant, 2000), self.random.choice(["model", "text"]), time.monotonic()
        while not (job.done() or any(each[wanted] for each in job.outputs())):
            assert time.monotonic() - began < HANG_S, "a hang"
            time.sleep(0.1)
        job.cancel()

    def disconnect(self, variant: Variant) -> None:
        api, sign = f"{self.address}/gradio_api", {"files": (self.path.name, self.path.read_bytes())}
        (path,) = httpx.post(f"{api}/upload", files=sign, timeout=HANG_S).json()
        data = [LONG, [{"path": path}], None, *variant, "64", "", "", "", 0, 1, None, 2000]
        event = httpx.post(f"{api}/call/chat", json={"data": data}, timeout=HANG_S).json()["event_id"]
        speaking = self.random.random() < 0.5
        with httpx.stream("GET", f"{api}/call/chat/{event}", timeout=HANG_S) as response:
            updates = (json.loads(line[5:])[0] for line in response.iter_lines() if line.startswith("data: ["))
            next(each for each in updates if each["text"] or not speaking)

    def bad_file(self, variant: Variant) -> None:
        path = self.random.choice(BAD)
        try:
            self.submit(QUESTION, variant, files=[*self.files, handle_file(path)]).result(HANG_S)
        except AppError as error:
            assert path.name in str(error), f"an error that names no file: {error}"
        else:
            raise AssertionError(f"an answer about {path.name}")


def memory_mb(pid: int) -> float:
    """Of a process and its decoders. Pages that they share are counted once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            found = process.memory_full_info()
            total += getattr(found, "pss", found.uss)
    return total / 1e6


def levels(samples: list[float]) -> dict[str, Any]:
    """Medians of the second and the last quarter. The first is the warm-up."""
    quarter = max(len(samples) // 4, 1)
    early, late = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
    faults = [f"memory grew from {early:.0f} to {late:.0f} MB"] if late > early * (1 + GROWTH) else []
    return {"early_mb": round(early), "late_mb": round(late), "peak_mb": round(max(samples)), "faults": faults}


def crowd(folder: Path, models: list[str], clients: int, requests: int) -> dict[str, Any]:
    variants = [(models[0], False), (models[0], True), *((model, False) for model in models[1:])]
    # A small cache, so that it is full after the warm-up and visitors push each other out of it.
    with serving(folder / "crowd.log", *(f"--model={each}" for each in models), VLMDEMO_CACHE_GB="0.15") as address:
        visitors = [Visitor(address, seed, folder, variants) for seed in range(clients)]
        for visitor in visitors:
            for variant in variants:
                visitor.answer(variant)
                visitor.follow_up(variant)
        alike = clients - len({str(visitor.expected) for visitor in visitors})
        kinds = random.Random(0).choices(list(KINDS), list(KINDS.values()), k=requests)
        faults, memory, waits = ([f"{alike} visitors expect another's answers"] if alike else []), [], []

        def visit(number: int) -> None:
            visitor = visitors[number]
            for kind in kinds[number::clients]:
                asked = time.monotonic()
                try:
                    getattr(visitor, kind)(visitor.random.choice(variants))
                except Exception as error:
                    faults.append(f"{kind}: {error!r}")
                waits.append(time.monotonic() - asked)
                memory.append(memory_mb(address.process.pid))
                print(f"{len(waits)} of {requests}, {memory[-1]:.0f} MB", end="\r", file=sys.stderr)

        began = time.monotonic()
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(visit, range(clients)))
        seconds = round(time.monotonic() - began)
        time.sleep(5)  # for the last disconnect to be noticed
        if psutil.Process(address.process.pid).cpu_percent(3) > 25:
            faults.append("abandoned work still holds the device")
        for visitor in visitors:
            visitor.client.close()
    faults += ["the server logged a traceback"] if "Traceback" in (folder / "crowd.log").read_text() else []
    level, times = levels(memory), {"seconds": seconds, "longest_s": round(max(waits))}
    return {"run": "crowd", **Counter(kinds), **times, **level, "faults": faults + level["faults"]}


def switching(folder: Path, models: list[str], rounds: int) -> dict[str, Any]:
    """With room for one at a time, so that each request unloads a model and loads another."""
    flags = [f"--model={each}" for each in models[:2]]
    listed = subprocess.run(
        [sys.executable, "-m", "vlmdemo", "models", "--device=cpu", "--json", *flags], capture_output=True, check=True
    )
    largest = max(json.loads(line)["memory_bytes"] for line in listed.stdout.splitlines())
    variants, memory = [(model, four_bit) for four_bit in (False, True) for model in models[:2]], []
    with serving(
        folder / "switching.log", *flags, VLMDEMO_MEMORY_GB=str(add_working_room(largest) * 1.01 / 1e9)
    ) as address:
        visitor, loads = Visitor(address, 0, folder, variants), 0
        for number in range(rounds):
            for variant in variants:
                job = visitor.submit(QUESTION, variant)
                visitor.check("answer", variant, answer := job.result(HANG_S))
                loads += not answer["reused_tokens"]  # a model's cache leaves with it
            memory.append(memory_mb(address.process.pid))
            print(f"round {number + 1} of {rounds}, {memory[-1]:.0f} MB", end="\r", file=sys.stderr)
        visitor.client.close()
    return {"run": "switching", "rounds": rounds, "loads": loads, **levels(memory)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("clients", 16), ("requests", 500), ("rounds", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", action="append", dest="models", help="at least twice; default: the 256M SmolVLMs")
    given = parser.parse_args(argv)
    models, faults = given.models or [SMOLVLM, SMOLVLM2], []
    with tempfile.TemporaryDirectory() as folder:
        runs = [lambda: crowd(Path(folder), models, given.clients, given.requests)] if given.requests else []
        for run in runs + ([lambda: switching(Path(folder), models, given.rounds)] if given.rounds else []):
            print(json.dumps(line := run()), flush=True)
            faults += line["faults"]
        for log in Path(folder).glob("*.log") if faults else ():
            print(log.read_text(), file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main())
