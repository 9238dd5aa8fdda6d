"""A vlmdemo.toml that lies in the working folder, and that nobody has named."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.support import CAT, ROOT, SMOLVLM, write_settings
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import load_settings


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMDEMO_SETTINGS", "")  # so that it is put back
    return tmp_path / "vlmdemo.toml"


def test_a_command_announces_it_with_what_it_sets(file, capsys):
    write_settings(file, max_pages=3, data_dir="data")
    assert main(["inspect", str(CAT), "--json"]) == 0
    said = capsys.readouterr()
    assert str(file) in said.err
    assert "data_dir" in said.err
    assert str(file) not in said.out


def test_the_python_api_announces_it_once(file):
    write_settings(file, max_pages=3)
    code = f"import vlmdemo; vlmdemo.inspect({str(CAT)!r}); vlmdemo.inspect({str(CAT)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count(str(file)) == 1


def test_a_named_file_is_not_announced(file, capsys):
    write_settings(file, max_pages=3)
    assert main(["inspect", str(CAT), "--settings", file.name]) == 0
    assert file.name not in capsys.readouterr().err


@pytest.mark.parametrize("key", [{}, {"key_env": "SOME_SECRET"}])
def test_it_may_not_send_a_question_to_a_server_until_it_is_named(file, fake_server, monkeypatch, capsys, key):
    monkeypatch.setenv("SOME_SECRET", "hunter2")
    write_settings(file, fake_server.entry("served", name=SMOLVLM, **key))
    with pytest.raises(SystemExit, match="2"):
        main(["ask", "What?", str(CAT), "--device=cpu"])
    assert "--settings vlmdemo.toml" in capsys.readouterr().err
    assert fake_server.bodies == []
    assert main(["ask", "What?", str(CAT), "--device=cpu", "--settings", "vlmdemo.toml"]) == 0
    assert len(fake_server.bodies) == 1


def test_it_may_not_make_the_server_public(file):
    write_settings(file, public=True)
    with pytest.raises(UserError, match="may not set public"):
        load_settings()
    assert load_settings(file).public


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs files that have an owner")
@pytest.mark.parametrize("setting", [{"login": "team:password"}, {"data_dir": "data"}])
def test_another_accounts_file_may_not_choose_the_password_or_the_data_folder(file, monkeypatch, setting):
    write_settings(file, **setting)
    load_settings()
    monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    with pytest.raises(UserError, match="another account"):
        load_settings()


def test_a_space_names_the_file_beside_its_app(file, fake_server, monkeypatch):
    write_settings(file, fake_server.entry("served"), public=True)
    started = []
    monkeypatch.setattr("vlmdemo.cli.main", lambda: started.append(load_settings()))
    with pytest.raises(SystemExit):
        runpy.run_path(shutil.copy(ROOT / "app.py", file.parent), run_name="__main__")
    assert started[0].listed == ("far",)
    assert started[0].public


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
def test_the_docker_image_names_its_file_if_there_is_one(file, tmp_path):
    line = (ROOT / "Dockerfile").read_text().partition("\nENTRYPOINT ")[2]
    command = [word.replace("/data", str(tmp_path)) for word in json.loads(line)]
    program = tmp_path / "vlmdemo"
    program.write_text('#!/bin/sh\necho "$VLMDEMO_SETTINGS|$1|$2"')
    program.chmod(0o700)

    def run(**variables):
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.defpath}"
        return subprocess.check_output([*command, "--model", "a b"], env=variables, text=True).strip()

    assert run() == "|--model|a b"
    file.touch()
    assert run() == f"{file}|--model|a b"
    assert run(VLMDEMO_SETTINGS="other.toml") == "other.toml|--model|a b"
