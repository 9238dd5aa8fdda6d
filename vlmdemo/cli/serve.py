"""`vlmdemo serve`."""

from argparse import Namespace

from vlmdemo.settings import Settings
from vlmdemo.ui.app import launch


def run(arguments: Namespace, settings: Settings) -> int:
    launch(settings).block_thread()
    return 0
