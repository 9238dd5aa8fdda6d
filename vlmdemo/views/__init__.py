"""Turn layouts, answers, marks and attention into pictures, HTML and words, without Gradio.

A *layout* says how a model resizes one picture or clip and cuts it into visual tokens. A *visual* is that input
together with its layout. Both are defined in `families.layout`.

The `*_layers` modules build the layers of a `scene`. The browser draws a scene with the scripts in `static/`, and
`painting` draws it with Pillow.

The browser's viewer has no dependencies, so that it works in a file that is opened offline.
"""
