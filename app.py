"""`python app.py` is `vlmdemo`; Hugging Face Spaces start here."""

from vlmdemo.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
