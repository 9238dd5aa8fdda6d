"""`vlmdemo serve`."""

import signal
from argparse import Namespace
from importlib import import_module

from vlmdemo.settings import Settings


def run(arguments: Namespace, settings: Settings) -> int:
    if settings.zero_gpu:
        import_module("spaces")  # before anything can touch CUDA
    from vlmdemo.ui.app import launch

    page = launch(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are removed
    page.block_thread()
    return 0
