"""`python app.py` is `vlmdemo`; Hugging Face Spaces start here."""

import os
from pathlib import Path

from vlmdemo.cli import main
from vlmdemo.core.settings import FILE_NAME

if __name__ == "__main__":
    # A Space is started with no flags. Whoever put its settings beside this file could as well have changed the code.
    settings_file = Path(__file__).with_name(FILE_NAME)
    if settings_file.is_file() and not os.environ.get("VLMDEMO_SETTINGS"):
        os.environ["VLMDEMO_SETTINGS"] = str(settings_file)
    raise SystemExit(main())
