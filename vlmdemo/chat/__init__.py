"""Conversations: columns, exchanges and saved files. No Gradio and no HTML.

These terms are used throughout. `conversation.py` defines those for the parts of a conversation.

- An *input* is one picture, page or clip. It is a `Media` as the user gave it, and a `Visual` as a model got it.
  Inputs are numbered across the whole conversation.
- A *budget* is the most visual tokens that one input may take.
- A *task* is a preset question, such as "describe" or "detect", which each family of models words in its own way.
- *Marks* are the points, boxes, polygons and tracks in an answer.
- A *closer look* asks a question again about regions of a picture, and keeps one of the answers. The *first look* is
  the answer about the inputs as they were given. An answer that had no closer look is its own first look.
"""
