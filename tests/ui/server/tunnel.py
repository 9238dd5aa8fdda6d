"""The app, with Gradio's tunnel stood in for: it gives an address and connects to nothing."""

from gradio import networking

from vlmdemo.cli import main

LINK = "https://example.invalid"

if __name__ == "__main__":
    networking.setup_tunnel = lambda **options: LINK
    raise SystemExit(main())
