"""Scripts that repeat an answer with no vlmdemo in them."""

from collections.abc import Sequence

from vlmdemo.chat.exchange import Exchange

SCRIPT_KINDS = ("transformers", "openai")


def make_script(kind: str, exchange: Exchange, files: Sequence[str] = ()) -> str:
    """The files go by their names, unless their paths are given."""
    from vlmdemo.chat.export import for_openai, for_transformers  # only now, as they import torch

    return (for_transformers if kind == "transformers" else for_openai).script(exchange, files)
