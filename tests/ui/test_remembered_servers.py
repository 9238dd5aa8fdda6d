"""A server that was added by its address, after a restart, in a terminal, and for other visitors."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from gradio.context import LocalContext

from tests.support import CAT, DATA, SMOLVLM, SMOLVLM2, SMOLVLM_500M, write_settings
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import servers
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.selector.selector import build_selector_value
from vlmdemo.ui.visitor import Visitor

SAMPLE = DATA / "formats" / "servers-1" / "servers.json"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMDEMO_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def start(data, engine, monkeypatch):
    """Starts the app anew, as far as its model picker."""
    monkeypatch.setattr("vlmdemo.cli.serve.run", lambda _, settings: ModelPicker(settings, engine.pool))
    return lambda *flags: main(["serve", *flags])


@pytest.fixture
def proxy():
    """Calling it makes all further events come through a proxy."""
    yield lambda: LocalContext.request.set(SimpleNamespace(headers={"host": "localhost", "x-real-ip": "192.0.2.1"}))
    LocalContext.request.set(None)


def names(picker):
    return [each.model for each in picker.list_models()]


def test_a_server_that_is_switched_off_is_waited_for_once_however_many_models_it_has(start, fake_server, monkeypatch):
    fake_server.models = [SMOLVLM, SMOLVLM2, SMOLVLM_500M]
    added = start().add_server(fake_server.url)
    fake_server.close()
    asked, list_models = [], servers.list_models
    monkeypatch.setattr(servers, "list_models", lambda server: asked.append(server) or list_models(server))
    assert set(added) <= set(names(start()))
    assert len(asked) == 1


def test_it_is_still_there_after_a_restart(start, fake_server):
    (name,) = start().add_server(fake_server.url)
    picker = start()
    assert name in names(picker)
    assert picker.find_checkpoint(name).server.url == fake_server.url


def test_a_batch_on_it_runs_and_resumes_in_a_terminal(start, fake_server, tmp_path):
    (name,) = start().add_server(fake_server.url)
    (tmp_path / "in").mkdir()
    shutil.copy(CAT, tmp_path / "in")
    command = ["batch", f"{tmp_path}/in", "--prompt=What?", f"--column={name}", "--device=cpu", f"--out={tmp_path}/out"]
    assert main(command) == 0
    assert main(command) == 0
    assert len(fake_server.bodies) == 1


@pytest.mark.parametrize("closed_by", ["login", "proxy", "root path"])
def test_other_visitors_neither_get_it_nor_add_one_nor_name_a_folder(
    start, fake_server, proxy, monkeypatch, tmp_path, closed_by
):
    picker, visitor = start(), Visitor()
    (name,) = picker.add_server(fake_server.url)
    visitor.typed_models.append(name)
    if closed_by == "proxy":
        proxy()
    elif closed_by == "login":
        monkeypatch.setenv("VLMDEMO_LOGIN", "team:password")
        picker = start()
    else:
        picker = start("--root-path", "/vlm")
    assert names(picker) == [picker.default_model]
    assert name not in str(build_selector_value(picker, visitor, picker.default_model, False))
    assert picker.find_checkpoint(name) is None
    assert {column.model for column in picker.default_pair} == {picker.default_model}
    for model in (name, str(tmp_path)):
        with pytest.raises(UserError, match="only the models in the list"):
            picker.add_typed_model(visitor, model)
    with pytest.raises(UserError, match="Only this server's owner"):
        picker.add_server(fake_server.url)


@pytest.mark.parametrize("given", ["url", "host", "name"])
def test_it_can_be_forgotten_while_the_page_runs(start, fake_server, data, capsys, given):
    picker = start()
    (name,) = picker.add_server(fake_server.url)
    host = f"127.0.0.1:{fake_server.server_port}"
    assert main(["models", "--forget", {"url": fake_server.url, "host": host, "name": name}[given]]) == 0
    assert name in capsys.readouterr().out
    assert name not in names(picker)
    assert host not in (data / "servers.json").read_text()


def test_the_models_command_lists_it_and_forgets_no_other(start, fake_server, capsys):
    (name,) = start().add_server(fake_server.url)
    assert main(["models", "--forget", "other.invalid"]) == 1
    assert name in capsys.readouterr().err
    assert main(["models", "--device=cpu", "--json"]) == 0
    assert name in [json.loads(line)["model"] for line in capsys.readouterr().out.splitlines()]


def test_a_name_keeps_its_address_when_the_host_has_a_second_server(start, fake_server):
    picker, other = start(), fake_server.url.replace("/v1", "/other/v1")
    (first,), (second,) = picker.add_server(fake_server.url), picker.add_server(other)
    assert find_entry(first).server.url == fake_server.url
    assert find_entry(second).server.url == other
    assert picker.add_server(other) == [second]


def test_processes_that_add_at_once_lose_nothing(data):
    code = (
        "import sys, pathlib; from vlmdemo.engine.checkpoints.servers_file import remember_models\n"
        "for name in (f'{sys.argv[2]}{n}' for n in range(30)):\n"
        "    remember_models(pathlib.Path(sys.argv[1]), 'http://127.0.0.1:1/v1', {name: name})"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code, data / "servers.json", name]) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(json.loads((data / "servers.json").read_text())["models"]) == 60


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_only_the_owner_can_read_the_addresses_and_none_holds_a_password(start, fake_server, data):
    picker = start()
    picker.add_server(fake_server.url)
    with pytest.raises(UserError, match="no key or password") as caught:
        picker.add_server(fake_server.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(caught.value)
    assert "hunter2" not in (data / "servers.json").read_text()
    assert (data / "servers.json").stat().st_mode & 0o077 == 0


def test_the_first_format_is_read_whole(start, data):
    data.mkdir()
    shutil.copy(SAMPLE, data)
    start("--root-path", "/vlm")
    for model in json.loads(SAMPLE.read_text())["models"]:
        assert find_entry(model["name"]).server.url == model["url"]
        assert find_entry(model["name"]).server.served_as == model["served_as"]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 99}', "newer"), ("{", "damaged"), ('{"version": 1, "models": [7]}', "damaged")]
)
def test_a_file_that_cannot_be_read_is_left_and_a_server_can_still_be_added(
    start, data, fake_server, caplog, text, cause
):
    data.mkdir()
    (data / "servers.json").write_text(text)
    picker = start()
    (name,) = picker.add_server(fake_server.url)
    assert name in names(picker)
    assert cause in caplog.text
    assert (data / "servers.json").read_text() == text


def test_a_settings_file_that_nobody_named_cannot_bring_servers_in_its_data_folder(start, data, monkeypatch):
    data.mkdir()
    shutil.copy(SAMPLE, data)
    monkeypatch.delenv("VLMDEMO_DATA_DIR")
    monkeypatch.setattr("platformdirs.user_data_dir", lambda name: str(data / "own"))
    monkeypatch.chdir(data)
    write_settings(data / "vlmdemo.toml", data_dir=".")
    start()
    assert find_entry("gemma3:4b at 127.0.0.1:11434") is None
    start("--settings", "vlmdemo.toml", "--root-path", "/vlm")
    assert find_entry("gemma3:4b at 127.0.0.1:11434")
