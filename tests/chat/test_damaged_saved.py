"""A damaged saved conversation either opens as a consistent conversation, or is refused by its file's name."""

import hashlib
import zipfile
from pathlib import Path
from tempfile import mkdtemp

from hypothesis import example, given, settings

from tests.damage import COPIES, HARMS, JSON_HARMS, assert_consistent, damage
from tests.support import DATA
from vlmdemo.chat import saved
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings

SAMPLE = DATA / "formats/2/comparison.vlmdemo"
NO_HARM = []


def read(path, folder):
    return saved.read(path, folder, Settings(), lambda model: None)


def read_damaged(path):
    """Return the conversation in a damaged file, or None if it is refused. Check what must hold in either case."""
    content = path.read_bytes()
    media_folder = path.with_name("media")
    try:
        conversation = read(path, media_folder)
    except UserError as error:
        assert str(error).startswith(path.name)
        conversation = None
    assert path.read_bytes() == content
    assert set(path.parent.iterdir()) <= {path, media_folder}
    if conversation is not None:
        assert_consistent(conversation)
        for media in conversation.media:
            assert hashlib.sha256(media.path.read_bytes()).hexdigest() == media.digest
    return conversation


def make_path(tmp_path_factory):
    return Path(mkdtemp(dir=tmp_path_factory.getbasetemp())) / "damaged.vlmdemo"


@settings(max_examples=COPIES)
@given(HARMS)
@example(NO_HARM)
def test_a_damaged_archive_is_refused_or_opens_unchanged(tmp_path_factory, harms):
    path = make_path(tmp_path_factory)
    path.write_bytes(damage(SAMPLE.read_bytes(), harms))
    conversation = read_damaged(path)
    if harms == NO_HARM:
        assert conversation is not None
    if conversation is not None:  # The archive has checksums, so the damage cannot have reached its content.
        assert to_json(conversation) == to_json(read(SAMPLE, path.with_name("original")))


@settings(max_examples=COPIES * 2)
@given(JSON_HARMS)
@example(NO_HARM)
def test_damaged_json_is_refused_or_opens_as_a_conversation_that_can_be_saved_again(tmp_path_factory, harms):
    path = make_path(tmp_path_factory)
    with zipfile.ZipFile(SAMPLE) as original, zipfile.ZipFile(path, "w") as archive:
        for name in original.namelist():
            content = original.read(name)
            archive.writestr(name, damage(content, harms) if name == "conversation.json" else content)
    conversation = read_damaged(path)
    if harms == NO_HARM:
        assert conversation is not None
    if conversation is not None:
        second_path = path.with_name("again.vlmdemo")
        with second_path.open("wb") as file:
            saved.write(conversation, file)
        reopened = read(second_path, path.with_name("again"))
        assert to_json(reopened) == to_json(conversation.copy_without_undo())
