"""The shell that reports and exported chats share, and what it keeps out of them."""

from pathlib import Path

import pytest

from vlmdemo.core.errors import UserError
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


def test_models_that_differ_only_in_what_is_hidden_can_still_be_told_apart():
    models = ["/a/final", "/b/final", "m at one:1", "m at two:1"]
    names = [Redactor(models).redact_names(model) for model in models]
    assert names == ["final (1)", "final (2)", "m on server 1", "m on server 2"]


def test_a_command_keeps_its_prompt_and_the_paths_inside_its_folder(tmp_path: Path):
    redactor = Redactor(["/models/final"], [tmp_path])
    command = f"vlmdemo ask /etc/hosts '{tmp_path / 'sub' / 'a.png'}' --model=/models/final --settings=/srv/v.toml"
    assert redactor.redact_command(command) == "vlmdemo ask /etc/hosts sub/a.png --model=final --settings=v.toml"
