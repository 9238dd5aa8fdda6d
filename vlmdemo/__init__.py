"""Chat with vision-language models and see how each one cuts up its input.

The command line is the public interface. Modules of this package are private and may change.
"""

__version__ = "0.1.0"
__all__: list[str] = []
