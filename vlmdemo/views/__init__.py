"""Turn layouts, answers, marks and attention into pictures, HTML and words, without Gradio.

The `*_layers` modules build the layers of a `scene`. The browser draws a scene with the scripts in `static/`, and
`painting` draws it with Pillow.
"""
