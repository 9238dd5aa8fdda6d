"""Start the app, as the `vlmdemo` command does. A Hugging Face Space runs this file."""

import os
from pathlib import Path

from vlmdemo.cli import main
from vlmdemo.core.settings import FILE_NAME

if __name__ == "__main__":
    # A Space is started with no flags, so its settings file lies beside this one. It is safe to trust that file,
    # since whoever put it there could as well have changed the code.
    settings_file = Path(__file__).with_name(FILE_NAME)
    if settings_file.is_file() and not os.environ.get("VLMDEMO_SETTINGS"):
        os.environ["VLMDEMO_SETTINGS"] = str(settings_file)
    raise SystemExit(main())
