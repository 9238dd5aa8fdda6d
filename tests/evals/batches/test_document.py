"""The shell that reports and exported chats share, and what it keeps out of them."""

from pathlib import Path

import pytest

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import ModelEntry, Server
from vlmdemo.engine.checkpoints import registry
from vlmdemo.evals.batches.reporting.document import Foreword, find_terms, render_header, render_models, render_start
from vlmdemo.evals.batches.reporting.redaction import Redactor
from vlmdemo.families.catalog import RELEASES

FREE = next(release.id for release in RELEASES if release.commercial)
RESTRICTED = next(release.id for release in RELEASES if not release.commercial)


def test_a_licence_is_that_of_the_weights_and_not_of_their_name():
    assert find_terms("a", FREE).licence == "Apache-2.0"
    assert find_terms("a", f"{FREE} at box:8000").licence == "Apache-2.0"
    assert find_terms("a", FREE, source="someone/else").licence == "licence unknown"
    tuned = find_terms("a", "ours", source=f"{RESTRICTED} + lora, served as ours")
    assert tuned.is_non_commercial
    assert tuned.licence.endswith("non-commercial; its adapter's licence is unknown")
    assert render_models([tuned, tuned]).count('class="licence non-commercial"') == 1


def test_the_users_words_stay_text():
    html = render_start("</title><b>") + render_header("<b>", "<b>", "<b>")
    assert "<b>" not in html
    with pytest.raises(UserError, match="The title has 201 characters"):
        Foreword.from_typed("x" * 201, "")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("/srv/Ann Lee/scans/a.png cannot be read.", "a.png cannot be read."),
        (r"C:\Users\Ann Lee\a.png is not in '/srv/x/b'.", "a.png is not in 'b'."),
        ("http://box:8000/v1 does not answer.", "(address hidden) does not answer."),
        ("org/model at box:8000 failed, as did /models/final.", "org/model on a server failed, as did final."),
        ("Write xywh/pixels, 09/01/2019 or 1 / 2.", "Write xywh/pixels, 09/01/2019 or 1 / 2."),
    ],
)
def test_a_message_loses_its_folders_and_addresses(message, expected):
    assert Redactor(["org/model at box:8000", "/models/final"]).redact_message(message) == expected


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("Qwen/Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-7B-Instruct"),
        ("gpt-4.1-mini-2025-04-14", "gpt-4.1-mini-2025-04-14"),
        ("rednote-hilab/dots.ocr", "dots.ocr"),
        ("our dots.ocr", "our dots.ocr"),
        ("llava:13", "llava:13"),
        ("our llava:13", "our llava:13"),
        ("mistral-small:2506", "mistral-small:2506"),
        ("us.amazon.nova-pro-v1:0", "us.amazon.nova-pro-v1:0"),
        ("gemma-3@q4_k_m", "gemma-3@q4_k_m"),
        ("claude-3-5-sonnet@20240620", "claude-3-5-sonnet@20240620"),
        ("hf.co/unsloth/gemma-3-GGUF:Q4_K_M at gpubox:11434", "gemma-3-GGUF:Q4_K_M on a server"),
        ("qwen3-vl:2b at gpubox:11434", "qwen3-vl:2b on a server"),
        ("qwen3-vl:2b at gpubox:11434 (2)", "qwen3-vl:2b on a server (2)"),
        ("/home/ada/my runs/tuned/", "tuned"),
        (r"C:\Users\ada\tuned", "tuned"),
        (r"\\nas\share\tuned", "tuned"),
        ("runs/ada/tuned", "tuned"),
        ("/srv/models/llava.Q4_K_M.gguf at 10.0.0.5:8080/v1", "llava.Q4_K_M.gguf on a server"),
        ("http://ada:secret@gpubox:8000/v1/tuned?key=1", "tuned"),
        ("https://gpubox", "A model on a server"),
        ("tuned@gpubox", "tuned"),
        ("tuned-10.0.0.5:8000", "tuned"),
        ("tuned (gpu.corp.example)", "tuned"),
        ("tuned [fd00::5]:8000", "tuned"),
        ("tuned gpubox:8000", "tuned"),
    ],
)
def test_a_model_is_named_without_its_place(model, shown):
    assert Redactor([model]).name_model(model) == shown


@pytest.mark.parametrize("model", ["/srv/a.gguf at box:8080", "org/m at box:8080", "m@box", "org/dots.ocr", "/a/final"])
def test_a_columns_title_has_the_models_public_name(model):
    redactor = Redactor([model])
    assert redactor.redact_names(Column(model, budget=64).title) == f"{redactor.name_model(model)}, budget 64"


def test_a_listed_models_name_loses_its_own_servers_host(monkeypatch):
    served = ModelEntry(name="tuned_GPUbox", id=FREE, server=Server("http://gpubox.corp.example/v1", "tuned"))
    local = ModelEntry(name="Good at maths", id=FREE)
    monkeypatch.setattr(registry, "_settings_entries", {served.name: served, local.name: local})
    redactor = Redactor([served.name, local.name])
    assert [redactor.name_model(entry.name) for entry in (served, local)] == ["tuned", "Good at maths"]
    assert redactor.redact_names("Use tuned_GPUbox or Good at maths.") == "Use tuned or Good at maths."


def test_models_that_differ_only_in_what_is_hidden_can_still_be_told_apart():
    models = ["/a/final", "/b/final", "m at one:1", "m at two:1"]
    names = [Redactor(models).redact_names(model) for model in models]
    assert names == ["final (1)", "final (2)", "m on server 1", "m on server 2"]


def test_a_command_keeps_its_prompt_and_the_paths_inside_its_folder(tmp_path: Path):
    redactor = Redactor(["/models/final"], [tmp_path])
    command = f"vlmdemo ask /etc/hosts '{tmp_path / 'sub' / 'a.png'}' --model=/models/final --settings=/srv/v.toml"
    assert redactor.redact_command(command) == "vlmdemo ask /etc/hosts sub/a.png --model=final --settings=v.toml"


def test_a_command_has_a_placeholder_for_a_servers_address():
    command = "vlmdemo batch . '--column=org/m at box:8000,seed=1' '--prompt=Is it on a server?'"
    comment, redacted = Redactor(["org/m at box:8000"]).redact_command(command).splitlines()
    assert comment.startswith("# ") and "SERVER_ADDRESS" in comment
    assert redacted == command.replace("box:8000", "SERVER_ADDRESS")
