"""An answer against what was expected. `judge.py` picks the rule; nothing here knows of models or files."""
