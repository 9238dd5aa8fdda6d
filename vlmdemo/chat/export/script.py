"""Write a Python script that repeats an answer without vlmdemo."""

from collections.abc import Sequence

from vlmdemo.chat.exchange import Exchange

SCRIPT_KINDS = ("transformers", "openai")  # Each is the library that the script uses.


def make_script(kind: str, exchange: Exchange, files: Sequence[str] = ()) -> str:
    """Return the script's source. It opens the attachments by their file names, unless `files` has their paths."""
    from vlmdemo.chat.export import for_openai, for_transformers  # Imported late, since they import torch.

    if kind == "transformers":
        return for_transformers.write_script(exchange, files)
    return for_openai.write_script(exchange, files)
