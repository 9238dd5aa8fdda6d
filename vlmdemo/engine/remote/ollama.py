"""Notices when Ollama may have dropped pictures.

It makes a message of each picture, and silently leaves out the earliest messages until the rest fit its context.
"""

from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints.servers import fetch_ollama_context

FINGERPRINT = "fp_ollama"  # The `system_fingerprint` of its replies.
_DEFAULT_CONTEXT_TOKENS = 4096  # With less than 23 GiB of GPU memory.
_TOKENS_PER_PICTURE = 768  # What it counts for any picture of a model with a projector file.


def note_dropped_pictures(server: Server, picture_count: int, text_tokens: int, visual_tokens: int) -> list[Note]:
    """Return a note if the prompt may not have fitted Ollama's context. `visual_tokens` is 0 if it is unknown."""
    needed_tokens = text_tokens + max(visual_tokens, picture_count * _TOKENS_PER_PICTURE)
    if picture_count == 0 or needed_tokens <= _DEFAULT_CONTEXT_TOKENS:
        return []
    context_tokens = fetch_ollama_context(server)
    if context_tokens and needed_tokens <= context_tokens:
        return []
    context = f"{context_tokens:,}" if context_tokens else f"by default {_DEFAULT_CONTEXT_TOKENS:,}"
    text = (
        f"Ollama may have dropped the earliest pictures: this prompt can take about {needed_tokens:,} tokens, and its "
        f"context is {context}. Start it with a larger OLLAMA_CONTEXT_LENGTH."
    )
    return [Note("server_layout", text)]
