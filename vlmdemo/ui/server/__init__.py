"""The HTTP side of the app: the security guards around Gradio, the uploads folder, and the routes that we add."""
