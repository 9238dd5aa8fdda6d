"""What `ask --code` does with the script for an answer: print it or write it to a file, and save its frames."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.inputs import Locations, Script
from vlmdemo.chat.export.script import make_script, save_frames, save_source
from vlmdemo.cli.output import Output


class ScriptExporter:
    """Makes a script for each answer of one command. The last is the one that is printed or written."""

    def __init__(self, arguments: Namespace, output: Output) -> None:
        self._arguments = arguments
        self._output = output
        self._last_script: Script | None = None
        self._saved_folders: set[str] = set()
        self._locations: Locations | None = None

    def add(self, exchange: Exchange) -> str:
        """Make the script for an answer, save any frames that it needs, and return its source."""
        self._locations = self._locations or _choose_locations(self._arguments)
        script = make_script(self._arguments.code, exchange, self._locations)
        if script.frames and script.frames.folder_name not in self._saved_folders:
            parent = self._locations.frames_parent or self._arguments.code_file.parent
            folder = save_frames(script.frames, parent)
            self._saved_folders.add(script.frames.folder_name)
            self._output.note(f"The script reads the decoded frames in {folder}.")
        self._last_script = script
        return script.source

    def deliver_last(self) -> None:
        """Write the last script to --code-file. Without that, print it, unless a JSON line has it already."""
        if self._last_script is None:
            return
        if self._arguments.code_file:
            save_source(self._last_script, self._arguments.code_file)
            self._output.note(f"The script is {self._arguments.code_file}.")
        elif not self._output.as_json:
            print(self._last_script.source, end="")


def _choose_locations(arguments: Namespace) -> Locations:
    """Return where the script will find its files. One that is printed is to be run in the current folder."""
    files = arguments.files
    if arguments.code_file:
        frames_parent = None
        if arguments.code_file.parent.resolve() != Path.cwd().resolve():
            files = [str(Path(file).absolute()) for file in files]
    elif os.access(".", os.W_OK):
        frames_parent = Path()
    else:
        frames_parent = Path(tempfile.mkdtemp(prefix="vlmdemo-script-"))
    return Locations(files, has_files=not arguments.repeat, frames_parent=frames_parent)
