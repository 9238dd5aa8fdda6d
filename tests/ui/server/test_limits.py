"""The cap on all uploads, and an end in mid-answer."""

import os
import signal
import subprocess
import sys
import time

import openai
import pytest
import requests
from gradio_client import Client

from tests.serving import eventually, serving
from vlmdemo.ui.server.uploads import Uploads


def test_a_broken_upload_goes_long_before_a_whole_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    uploads = Uploads()
    (broken := uploads.folder / "tmp1").touch()
    (whole := uploads.folder / "abc").mkdir()
    for path in (broken, whole):
        os.utime(path, (time.time() - 600,) * 2)
    uploads.expire(86_400, [])
    assert list(uploads.folder.iterdir()) == [whole]


@pytest.mark.slow
def test_uploads_have_a_total_cap_and_ctrl_c_in_mid_answer_is_quiet(tmp_path, tiny_model):
    model = tiny_model("qwen3_vl")
    with serving(log := tmp_path / "log", "--model", model, VLMDEMO_MAX_UPLOADS_GB="0.001") as url:
        replies = [
            requests.post(f"{url}/gradio_api/upload", files={"files": ("a.png", os.urandom(600_000))}) for _ in range(2)
        ]
        assert [each.status_code for each in replies] == [200, 413]
        assert "VLMDEMO_MAX_UPLOADS_GB" in replies[1].text
        job = Client(url).submit("Hi", max_new_tokens=30_000, api_name="/chat")
        asked = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30_000}
        next(
            stream := openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(**asked, stream=True)
        )
        eventually(lambda: any(each["text"] for each in job.outputs()))
        os.killpg(url.process.pid, signal.SIGINT)
        assert url.process.wait(120) == 0
        stream.close()
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_ctrl_c_in_mid_answer_ends_a_command_quietly(tiny_model):
    command = [
        sys.executable,
        "-m",
        "vlmdemo",
        "ask",
        "Hi",
        "--model",
        tiny_model("qwen3_vl"),
        "--max-new-tokens=30000",
    ]
    pipes = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "env": os.environ | {"VLMDEMO_STOP_ON_REPEAT": "off"},
    }
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == 130
