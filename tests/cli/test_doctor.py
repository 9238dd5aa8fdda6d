import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import ROOT, SMOLVLM
from vlmdemo.cli import main
from vlmdemo.cli.doctor import models
from vlmdemo.engine import engine as engine_module
from vlmdemo.engine.local.decode.lean import LeanStep
from vlmdemo.engine.local.devices import find_device


@pytest.fixture
def doctor(capsys):
    def doctor(*flags):
        status = main(["doctor", "--device", "cpu", "--json", *flags])
        return status, {line["check"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}

    return doctor


@pytest.mark.slow
def test_it_passes_with_no_gradio_and_no_network(fake_hub):
    fake_hub.close()
    code = "import sys; sys.modules['gradio'] = None; from vlmdemo.cli import main; sys.exit(main(['doctor']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, env=os.environ)
    lines = done.stdout.splitlines()
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(lines) == 13, done.stdout + done.stderr
    assert {line[:4] for line in lines} == {"ok  "}, done.stdout + done.stderr
    assert [line[6:].partition(":")[0] for line in lines[:5]] == ["versions", "device", "dtype", "memory", "hub"]
    assert "not reachable" in lines[4]


def test_a_wrong_step_and_an_unused_card_fail_it(doctor, fake_hub, monkeypatch):
    fake_hub.close()
    rotations = LeanStep.build_rotations
    monkeypatch.setattr(LeanStep, "build_rotations", lambda step, positions: rotations(step, 0 * positions))
    monkeypatch.setattr(engine_module, "find_device", lambda given: replace(find_device(given), warning="Unused."))
    status, checks = doctor()
    assert status == 1
    assert checks["device"]["ok"] is False
    assert checks["dtype"]["ok"] is True
    assert [check["ok"] for name, check in checks.items() if "tiny" in name] == [False] * 8


@pytest.mark.parametrize(
    ("model", "said", "passed"),
    [
        (MOLMO, 'Fresh bread <points coords="1 1 734 312">it</points>', [True, True]),
        (QWEN, 'Fresh fish {"point_2d": [312, 734]}', [False, False]),
        (QWEN, 'FRESH BREAD {"bbox_2d": [625, 167, 844, 458]}', [True, True]),
        (SMOLVLM, "Fresh bread.", [True]),
    ],
)
def test_reading_and_pointing_are_judged_by_the_drawing(engine, tmp_path, model, said, passed):
    scripted = ScriptedEngine(said)
    scripted.pool = engine.pool
    assert [
        check.ok for check in models.check_real_model(scripted, model, False, tmp_path, lambda progress: None)
    ] == passed
    if len(passed) == 2:
        assert Image.open(tmp_path / "shapes.png").getpixel((640 * 0.734, 480 * 0.312)) == (255, 0, 0)


@pytest.mark.weights
@pytest.mark.slow
def test_smolvlm_reads_the_sign(doctor):
    status, checks = doctor("--model", SMOLVLM)
    assert status == 0, checks
    assert checks["SmolVLM-256M-Instruct reads a sign"]["ok"] is True, checks
