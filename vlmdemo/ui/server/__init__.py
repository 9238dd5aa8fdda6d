"""The HTTP side of the app: the security guards around Gradio, the uploads folder, and the routes that we add.

Gradio is fenced in: `guard.py` admits only uploads and the routes in use, and `access.py` checks each request's host
and origin. This package reaches into Gradio's internals, so check it before raising the pinned version.
"""
