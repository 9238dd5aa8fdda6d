"""Random damage to a file's bytes, for property tests of the code that reads files."""

import os

from hypothesis import strategies as st

from vlmdemo.chat.stored.writer import to_json

COPIES = int(os.environ.get("DAMAGED_COPIES", 20))

_DROPPED_BYTES = 37
_POSITIONS = st.one_of(st.integers(0, 300), st.integers(0, 10**6))  # Damage to a header has the most effect.
_HARM = st.tuples(st.sampled_from(["write", "insert", "drop", "cut"]), _POSITIONS, st.binary(min_size=1, max_size=8))
# Random bytes nearly always make JSON unreadable. A changed character often leaves it valid, and so gets further.
_TYPO = st.tuples(st.just("write"), st.integers(0, 10**6), st.sampled_from([b"0", b"9", b"-", b"x", b" "]))

HARMS = st.lists(_HARM, min_size=1, max_size=3)
JSON_HARMS = st.one_of(HARMS, st.lists(_TYPO, min_size=1, max_size=2))


def damage(content, harms):
    """Return the bytes after each harm has overwritten, inserted or dropped some, or has cut off the rest."""
    for kind, position, new_bytes in harms:
        position %= len(content) + 1
        head = content[:position]
        tail = content[position:]
        if kind == "write":
            content = head + new_bytes + tail[len(new_bytes) :]
        elif kind == "insert":
            content = head + new_bytes + tail
        elif kind == "drop":
            content = head + tail[_DROPPED_BYTES:]
        else:
            content = head
    return content


def assert_consistent(conversation):
    """Check what the rest of the program relies on in a conversation that has been read from storage."""
    assert len(conversation.threads) == len(conversation.columns) > 0
    for thread in conversation.threads:
        assert len(thread) == len(conversation)
        for exchange in thread:
            if exchange.request:
                assert exchange.request.turns[-1] == exchange.question
                assert exchange.answer.finish, "an answer that was read from storage cannot still be under way"
    for replaced in conversation.replaced_turns:
        assert len(replaced.tails) == len(conversation.columns)
    assert to_json(conversation), "it can be stored again"
