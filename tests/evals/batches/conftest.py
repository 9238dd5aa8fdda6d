"""A batch on a stand-in server, run by the command in a folder of its own."""

import json
import signal
import zipfile
from pathlib import Path

import pytest

from tests.support import DATA, SMOLVLM, noise, write_settings
from vlmdemo.cli import main


class ServedBatch:
    """Two pictures in `in`, a model named `far`, and the results in `out`. `said` has what the last run printed."""

    def __init__(self, server, capsys):
        self.server, self.said, self._capsys = server, "", capsys
        Path("in").mkdir()
        for seed, name in enumerate(("a.png", "b.png")):
            noise((32, 32), seed).save(Path("in", name))
        write_settings(Path("listed.toml"), server.entry("served", concurrency=1))

    def run(self, *flags, source="in", out="out", columns=("far",)):
        named = [f"--column={column}" for column in columns]
        status = main(["batch", source, f"--out={out}", "--settings=listed.toml", "--device=cpu", *named, *flags])
        printed = self._capsys.readouterr()
        self.said = printed.out + printed.err
        return status

    def say(self, text):
        self.server.script = [{"content": text}]

    def say_in_turn(self, *texts):
        for text in texts:
            choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
            self.server.replies.append((200, {}, {"choices": [choice]}))

    @property
    def asked(self):
        return len(self.server.bodies)

    def lines(self, name="results.jsonl"):
        return [json.loads(line) for line in Path("out", name).read_text().splitlines()]

    def files(self):
        return {path.name: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file()}

    def unpack_first_format(self):
        """Unpack a batch as the first release left it, with fields, a picture inside its table, and a grade."""
        with zipfile.ZipFile(DATA / "formats/1/batch.zip") as sample:
            sample.extractall()

    def resume_first_format(self, *flags):
        return self.run("--fields=animal", "--budget=64", *flags, source="table.tsv", columns=[SMOLVLM])


@pytest.fixture
def batch(fake_server, fake_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield ServedBatch(fake_server, capsys)
    signal.signal(signal.SIGTERM, handler)
