"""Crowd the real server on loopback, and switch its models back and forth. Exits with 1 if anything went wrong.

Usage: python -m scripts.soak [--clients 16] [--requests 500] [--rounds 20] [--model A --model B]

The models are SmolVLM-256M in both precisions and SmolVLM2-256M. Each client has a picture of its own, and every answer
must have the tokens that the quiet server gave for it. The memory's growth is the median of the last quarter against
that of the second.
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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from gradio_client import Client, handle_file
from gradio_client.client import Job
from gradio_client.exceptions import AppError
from PIL import Image, ImageDraw, ImageFont

from tests.serving import Address, serving
from tests.support import DATA, SMOLVLM, SMOLVLM2
from vlmdemo.engine.local.sizes import add_working_room

TIMEOUT_S = 300  # A request that takes longer counts as a hang.
MAX_MEMORY_GROWTH = 0.05  # Memory that grows by no more than this share counts as level.
MAX_IDLE_CPU_PERCENT = 25
# What visitors do, and how often relative to the rest. Each name is a key of `Visitor.actions`.
ACTION_WEIGHTS = {"answer": 10, "follow_up": 2, "compare": 1, "inspect": 2, "stop": 2, "disconnect": 1, "bad_file": 2}
BAD_FILES = [DATA / "inputs" / name for name in ("cut_short.mp4", "login_page.jpg", "empty.png", "audio_only.mp4")]
QUESTION = "What number is written?"
SHORT_ANSWER_TOKENS = 12
STORY_PROMPT = "Tell a very long story about this number."
STORY_TOKENS = 2000

Report = dict[str, Any]  # One run's line of JSON. Its `faults` lists what went wrong.


class Variant(NamedTuple):
    """A model in one precision."""

    model: str
    four_bit: bool

    @property
    def column(self) -> str:
        """The variant as a column of a comparison."""
        suffix = ",4bit" if self.four_bit else ""
        return f"{self.model},budget=64{suffix}"


class Visitor:
    """A client of the API. Each of its actions raises an exception if the server gets something wrong.

    It asks about a sign with a number and a width of its own, so that another visitor's answer cannot pass for its own.
    """

    def __init__(self, address: Address, seed: int, folder: Path, variants: list[Variant]) -> None:
        self.address = address
        self.variants = variants
        self.rng = random.Random(seed)
        self.client = Client(address, verbose=False, analytics_enabled=False)
        self.expected_token_ids: dict[tuple[str, Variant], list[int]] = {}  # By action and variant.
        self.sign_width = 400 + seed
        self.sign_path = folder / f"{seed}.png"
        draw_sign(self.rng.randrange(1000, 10_000), self.sign_width).save(self.sign_path)
        self.sign = handle_file(self.sign_path)
        self.actions: dict[str, Callable[[Variant], None]] = {
            "answer": self.ask,
            "follow_up": self.ask_follow_up,
            "compare": self.compare,
            "inspect": self.inspect,
            "stop": self.stop,
            "disconnect": self.disconnect,
            "bad_file": self.send_bad_file,
        }

    def submit_chat(
        self, prompt: str, variant: Variant, files: list[Any], max_new_tokens: int = SHORT_ANSWER_TOKENS, **extra: Any
    ) -> Job:
        return self.client.submit(
            prompt,
            files=files,
            model=variant.model,
            four_bit=variant.four_bit,
            budget="64",
            max_new_tokens=max_new_tokens,
            api_name="/chat",
            **extra,
        )

    def check_answer(self, action: str, variant: Variant, answer: dict[str, Any]) -> None:
        """Check that an answer equals the first one for this action and variant, which a quiet server gave."""
        expected = self.expected_token_ids.setdefault((action, variant), answer["token_ids"])
        if answer["token_ids"] != expected:
            raise AssertionError(f"a wrong answer from {tuple(variant)}: {answer['text']!r}")

    def ask(self, variant: Variant) -> None:
        job = self.submit_chat(QUESTION, variant, [self.sign])
        self.check_answer("answer", variant, job.result(TIMEOUT_S))

    def ask_follow_up(self, variant: Variant) -> None:
        history = [{"role": "user", "text": "Look.", "files": [self.sign]}, {"role": "assistant", "text": "Yes."}]
        job = self.submit_chat(QUESTION, variant, files=[], history=history)
        self.check_answer("follow_up", variant, job.result(TIMEOUT_S))

    def compare(self, _variant: Variant) -> None:
        """Compare two variants that are picked at random. Each must answer as it does alone."""
        pair = self.rng.sample(self.variants, 2)
        columns = [variant.column for variant in pair]
        job = self.client.submit(
            QUESTION, columns, [self.sign], max_new_tokens=SHORT_ANSWER_TOKENS, api_name="/compare"
        )
        for variant, answer in zip(pair, job.result(TIMEOUT_S), strict=True):
            self.check_answer("answer", variant, answer)

    def inspect(self, _variant: Variant) -> None:
        layouts = self.client.submit(self.sign, api_name="/inspect").result(TIMEOUT_S)
        assert {layout["width"] for layout in layouts} == {self.sign_width}, "another's picture"

    def stop(self, variant: Variant) -> None:
        """Cancel a long answer, at random either while it waits or once it has some text."""
        job = self.submit_chat(STORY_PROMPT, variant, [self.sign], STORY_TOKENS)
        awaited_key = self.rng.choice(["model", "text"])  # The very first update has a model, but no text yet.
        start = time.monotonic()
        while not job.done():
            if any(update[awaited_key] for update in job.outputs()):
                break
            assert time.monotonic() - start < TIMEOUT_S, "a hang"
            time.sleep(0.1)
        job.cancel()

    def disconnect(self, variant: Variant) -> None:
        """Drop the connection of a long answer, at random either at its first update or once it has some text."""
        api_url = f"{self.address}/gradio_api"
        upload = {"files": (self.sign_path.name, self.sign_path.read_bytes())}
        (uploaded_path,) = httpx.post(f"{api_url}/upload", files=upload, timeout=TIMEOUT_S).json()
        arguments = list_chat_arguments(
            api_url,
            prompt=STORY_PROMPT,
            files=[{"path": uploaded_path}],
            model=variant.model,
            four_bit=variant.four_bit,
            budget="64",
            temperature=0,
            top_p=1,
            max_new_tokens=STORY_TOKENS,
        )
        call = httpx.post(f"{api_url}/call/chat", json={"data": arguments}, timeout=TIMEOUT_S)
        event_id = call.json()["event_id"]
        waits_for_text = self.rng.random() < 0.5
        with httpx.stream("GET", f"{api_url}/call/chat/{event_id}", timeout=TIMEOUT_S) as response:
            for line in response.iter_lines():
                if not line.startswith("data: ["):
                    continue
                update = json.loads(line.removeprefix("data:"))[0]
                if update["text"] or not waits_for_text:
                    return
        raise AssertionError("a stream that ended with no answer")

    def send_bad_file(self, variant: Variant) -> None:
        """Attach a file that cannot be read. The server must refuse it by name."""
        path = self.rng.choice(BAD_FILES)
        try:
            self.submit_chat(QUESTION, variant, [self.sign, handle_file(path)]).result(TIMEOUT_S)
        except AppError as error:
            assert path.name in str(error), f"an error that names no file: {error}"
        else:
            raise AssertionError(f"an answer about {path.name}")


@dataclass
class Observations:
    """What the crowd's threads have noted. There is a duration and a memory sample for each request."""

    faults: list[str] = field(default_factory=list)
    durations_s: list[float] = field(default_factory=list)
    memory_mb: list[float] = field(default_factory=list)


def list_chat_arguments(api_url: str, **values: Any) -> list[Any]:
    """Return every argument of /chat in order, as plain HTTP needs them. Those that are not named get their default."""
    info = httpx.get(f"{api_url}/info", timeout=TIMEOUT_S).json()
    parameters = info["named_endpoints"]["/chat"]["parameters"]
    return [values.get(parameter["parameter_name"], parameter["parameter_default"]) for parameter in parameters]


def draw_sign(number: int, width: int) -> Image.Image:
    image = Image.new("RGB", (width, 300), "white")
    font = ImageFont.load_default(120)
    ImageDraw.Draw(image).text((200, 150), str(number), fill="black", font=font, anchor="mm")
    return image


def measure_memory_mb(pid: int) -> float:
    """Return the memory of a process and its decoding workers. Pages that they share are counted once."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            memory = process.memory_full_info()
            total_bytes += getattr(memory, "pss", memory.uss)  # Only Linux has the proportional set size.
    return total_bytes / 1e6


def summarize_memory(samples_mb: list[float]) -> Report:
    """Compare the medians of the second and the last quarter of the samples. The first quarter is the warm-up."""
    quarter = max(len(samples_mb) // 4, 1)
    early_mb = statistics.median(samples_mb[quarter : 2 * quarter])
    late_mb = statistics.median(samples_mb[-quarter:])
    faults = []
    if late_mb > early_mb * (1 + MAX_MEMORY_GROWTH):
        faults.append(f"memory grew from {early_mb:.0f} to {late_mb:.0f} MB")
    return {"early_mb": round(early_mb), "late_mb": round(late_mb), "peak_mb": round(max(samples_mb)), "faults": faults}


def record_expected_answers(visitors: list[Visitor]) -> list[str]:
    """Have the visitors ask in turn, while the server is quiet. Return a fault if some got the same answers."""
    for visitor in visitors:
        for variant in visitor.variants:
            visitor.ask(variant)
            visitor.ask_follow_up(variant)
    distinct_answers = {str(visitor.expected_token_ids) for visitor in visitors}
    duplicate_count = len(visitors) - len(distinct_answers)
    return [f"{duplicate_count} visitors expect another's answers"] if duplicate_count else []


def act_concurrently(visitors: list[Visitor], actions: list[str], server_pid: int) -> Observations:
    """Deal the actions out among the visitors, each of which does its share in a thread of its own."""
    observations = Observations()

    def run_visitor(index: int) -> None:
        visitor = visitors[index]
        for action in actions[index :: len(visitors)]:
            start = time.monotonic()
            variant = visitor.rng.choice(visitor.variants)
            try:
                visitor.actions[action](variant)
            except Exception as error:
                observations.faults.append(f"{action}: {error!r}")
            observations.durations_s.append(time.monotonic() - start)
            memory_mb = measure_memory_mb(server_pid)
            observations.memory_mb.append(memory_mb)
            print(f"{len(observations.durations_s)} of {len(actions)}, {memory_mb:.0f} MB", end="\r", file=sys.stderr)

    with ThreadPoolExecutor(len(visitors)) as threads:
        list(threads.map(run_visitor, range(len(visitors))))  # Reading the results raises any thread's exception.
    return observations


def run_crowd(folder: Path, models: list[str], client_count: int, request_count: int) -> Report:
    """Have many visitors use the server at once. The first model is asked in both precisions."""
    first_model, *other_models = models
    variants = [Variant(first_model, four_bit=False), Variant(first_model, four_bit=True)]
    variants += [Variant(model, four_bit=False) for model in other_models]
    actions = random.Random(0).choices(list(ACTION_WEIGHTS), weights=list(ACTION_WEIGHTS.values()), k=request_count)
    log = folder / "crowd.log"
    flags = [f"--model={model}" for model in models]
    # The cache is small, so that it is full after the warm-up and visitors push each other out of it.
    with serving(log, *flags, VLMDEMO_CACHE_GB="0.15") as address:
        visitors = [Visitor(address, seed, folder, variants) for seed in range(client_count)]
        faults = record_expected_answers(visitors)
        start = time.monotonic()
        observations = act_concurrently(visitors, actions, address.process.pid)
        elapsed_s = time.monotonic() - start
        faults += observations.faults

        time.sleep(5)  # This lets the server notice the last disconnect.
        if psutil.Process(address.process.pid).cpu_percent(interval=3) > MAX_IDLE_CPU_PERCENT:
            faults.append("abandoned work still holds the device")
        for visitor in visitors:
            visitor.client.close()
    if "Traceback" in log.read_text():
        faults.append("the server logged a traceback")

    memory_report = summarize_memory(observations.memory_mb)
    return {
        "run": "crowd",
        **Counter(actions),
        "seconds": round(elapsed_s),
        "longest_s": round(max(observations.durations_s)),
        **memory_report,
        "faults": faults + memory_report["faults"],
    }


def estimate_gb_for_one_model(model_flags: list[str]) -> float:
    """Return a memory limit that just fits the largest of the models."""
    command = [sys.executable, "-m", "vlmdemo", "models", "--device=cpu", "--json", *model_flags]
    result = subprocess.run(command, capture_output=True, check=True)
    largest_bytes = max(json.loads(line)["memory_bytes"] for line in result.stdout.splitlines())
    return add_working_room(largest_bytes) * 1.01 / 1e9


def run_switching(folder: Path, models: list[str], round_count: int) -> Report:
    """Ask two models in turn with room for only one, so that each request unloads a model and loads another."""
    pair = models[:2]
    variants = [Variant(model, four_bit) for four_bit in (False, True) for model in pair]
    flags = [f"--model={model}" for model in pair]
    memory_gb = estimate_gb_for_one_model(flags)
    samples_mb = []
    load_count = 0
    with serving(folder / "switching.log", *flags, VLMDEMO_MEMORY_GB=str(memory_gb)) as address:
        visitor = Visitor(address, seed=0, folder=folder, variants=variants)
        for round_number in range(1, round_count + 1):
            for variant in variants:
                answer = visitor.submit_chat(QUESTION, variant, [visitor.sign]).result(TIMEOUT_S)
                visitor.check_answer("answer", variant, answer)
                if not answer["reused_tokens"]:  # A model's cache is dropped with it, so this model was loaded anew.
                    load_count += 1
            samples_mb.append(measure_memory_mb(address.process.pid))
            print(f"round {round_number} of {round_count}, {samples_mb[-1]:.0f} MB", end="\r", file=sys.stderr)
        visitor.client.close()
    return {"run": "switching", "rounds": round_count, "loads": load_count, **summarize_memory(samples_mb)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--model", action="append", dest="models", help="at least twice; default: the 256M SmolVLMs")
    arguments = parser.parse_args(argv)
    models = arguments.models or [SMOLVLM, SMOLVLM2]

    faults = []
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        if arguments.requests:
            report = run_crowd(folder, models, arguments.clients, arguments.requests)
            print(json.dumps(report), flush=True)
            faults += report["faults"]
        if arguments.rounds:
            report = run_switching(folder, models, arguments.rounds)
            print(json.dumps(report), flush=True)
            faults += report["faults"]
        if faults:
            for log in folder.glob("*.log"):
                print(log.read_text(), file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
