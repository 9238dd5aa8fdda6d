"""Chat with vision-language models and see how each one cuts up its input.

The names in `__all__` and the command line are the public interface. Modules of this package are private.
"""

from typing import TYPE_CHECKING, Any

from vlmdemo.core.errors import UserError

if TYPE_CHECKING:
    from vlmdemo.api.python import Chat, batch, inspect, models, side_by_side

__version__ = "0.1.0"
__all__ = ["Chat", "UserError", "batch", "inspect", "models", "side_by_side"]


def __getattr__(name: str) -> Any:
    """On first use, since every command and every decoding worker imports this file."""
    if name not in __all__:
        raise AttributeError(f"module 'vlmdemo' has no attribute {name!r}")
    from vlmdemo.api import python

    return getattr(python, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
