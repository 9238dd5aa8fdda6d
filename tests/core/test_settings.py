import json
from dataclasses import fields

import pytest

from tests.support import ROOT, SMOLVLM, write_settings
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings, load_settings


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "vlmdemo.toml"


def test_a_flag_wins_over_a_variable_which_wins_over_the_file(file, monkeypatch):
    write_settings(file, device="mps", max_pages=3, max_queue=4, four_bit=True)
    monkeypatch.setenv("VLMDEMO_DEVICE", "cuda")
    monkeypatch.setenv("VLMDEMO_MAX_PAGES", "7")
    settings = load_settings(device="cpu", four_bit=None)
    assert settings.device == "cpu"
    assert settings.max_pages == 7
    assert settings.max_queue == 4
    assert settings.four_bit is True


def test_paths_are_relative_to_the_file(tmp_path, monkeypatch):
    (tmp_path / "tuned").mkdir()
    file = write_settings(tmp_path / "other.toml", {"id": SMOLVLM, "adapter": "tuned"}, data_dir="votes")
    monkeypatch.setenv("VLMDEMO_SETTINGS", str(file))
    settings = load_settings()
    assert settings.data_dir == str(tmp_path / "votes")
    assert settings.entries[0].adapter == str(tmp_path / "tuned")
    assert settings.listed == ("tuned",)


def test_logins_come_from_a_table_or_a_variable_and_are_never_shown(file, monkeypatch):
    file.write_text('[login]\nteam = "a,b:c"')
    assert load_settings().login == (("team", "a,b:c"),)
    monkeypatch.setenv("VLMDEMO_LOGIN", "one:first, two:sec:ond")
    assert load_settings().login == (("one", "first"), ("two", "sec:ond"))
    assert "first" not in repr(load_settings())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_pages = ", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("max_page = 3", r"unknown setting max_page\. Did you mean max_pages\?"),
        ("max_pages = 2.5", "max_pages in .* is 2.5; it must be a whole number"),
        ("max_pages = true", "must be a whole number"),
        ("max_file_mb = nan", "must be a number above 0"),
        ("device = ['cpu']", "device in .* must be auto, cpu"),
        ("login = 'hunter2'", "cannot be used; it must be name:password"),
        ("[login]\nteam = 7", "password of team .* in quotes"),
        ("[login]\nteam = 'hunter2'\ndevice = 'cpu'", r"device in .* stands under \[login\]"),
        ("[models]\nid = 'a/b'", r"\[\[models\]\]"),
        ("[[models]]\nname = 'a'", "Model 1 .* has no id"),
        ("[[models]]\nid = 'a/b'\nmax_pages = 3", r"follows a line \[\[models\]\], has the unknown setting max_pages"),
        ("[[models]]\nid = 'a/b'\n[[models]]\nid = 'a/b'", "Model 2 .* is also called a/b"),
        ("[[models]]\nid = 'a/b'\nname = 'a,b'", "no comma"),
        ("[[models]]\nid = 'a/b'\nprecision = '8bit'", "must be full or 4bit"),
        ("[[models]]\nid = 'a/b'\nadapter_revision = 'v1'", "needs an adapter"),
        ("[[models]]\nid = 'a/b'\nserved_as = 'b'", "needs a url"),
        ("[[models]]\nid = 'a/b'\nurl = 'http://127.0.0.1'\nadapter = 'c/d'", "up to that server"),
        ("[[models]]\nid = 'a/b'\nurl = 'http://me:hunter2@127.0.0.1'", "no key or password in it"),
        ("[[models]]\nid = 'a/b'\nurl = 'http://127.0.0.1'\napi_key = 'hunter2'", "name that in key_env"),
        ("[[models]]\nid = 'a/b'\nurl = 'http://127.0.0.1'\nkey_env = 'sk-hunter2'", "the name of the variable"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_repeated(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        load_settings()
    assert "hunter2" not in str(caught.value)


def test_a_bad_variable_or_a_missing_file_is_a_wrong_call(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["models", "--settings", "absent.toml"])
    assert "absent.toml cannot be read" in capsys.readouterr().err
    monkeypatch.setenv("VLMDEMO_MAX_QUEUE", "many")
    with pytest.raises(SystemExit, match="2"):
        main(["models"])
    assert "VLMDEMO_MAX_QUEUE is 'many'" in capsys.readouterr().err


def test_the_owners_names_and_precisions_hold_in_the_commands(file, tiny_model, capsys):
    folder = tiny_model("isaac")
    small, whole = ({"name": name, "id": folder, "precision": name} for name in ("4bit", "full"))
    write_settings(file, small | {"name": "small"}, whole | {"name": "whole"}, device="cpu")

    def run(*words):
        assert main([*words, "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    assert {line["model"]: line["fixed_precision"] for line in run("models") if line["default"]} == {"small": "4bit"}
    (first,) = run("ask", "Hi", "--max-new-tokens=2")
    (second,) = run("ask", "Hi", "--max-new-tokens=2", "--model=whole", "--4bit")
    assert [(each["model"], each["precision"]) for each in (first, second)] == [
        ("small", "4bit-int4"),
        ("whole", "float32"),
    ]


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "settings.md").read_text()
    flags = {"host", "port", "share", "root_path", "models"}
    worked_out = {"entries", "zero_gpu", "found_file", "found_settings", "login_is_shared"}  # nobody can set these
    names = {each.name for each in fields(Settings)} - flags - worked_out
    assert {name for name in names if f"`{name}`" not in manual} == set()
