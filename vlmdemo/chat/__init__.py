"""Conversations: columns, exchanges and saved files. No Gradio and no HTML.

These terms are used throughout. `conversation.py` defines those for the parts of a conversation.

- The *page* is the web app, the *commands* are the command line, and the two *APIs* are for Python and for HTTP.
- A *batch* asks questions about many files, and keeps the answers as results.
- A *family* is a group of models with one architecture and one way of preprocessing, such as Qwen3-VL.
- An *input* is one picture, clip or page of a document. It is a `Media` as the user gave it, and a `Visual` as a
  model got it. Inputs are numbered across the whole conversation.
- A *budget* is the most visual tokens that one input may take.
- An input's *layout* says how it is resized and cut into visual tokens. A model's *geometry* computes layouts, and
  meets a budget through the processor's *size setting*, such as its maximum area. A layout's `basis` says whether it
  is exact, measured, estimated or unknown.
- A *task* is a preset question, such as "describe" or "detect", which each family of models words in its own way.
- *Marks* are the points, boxes, polygons and tracks in an answer. A family's `Grounding` parses them.
- A *closer look* asks a question again about regions of a picture, and keeps one of the answers. The *first look* is
  the answer about the inputs as they were given. An answer that had no closer look is its own first look.

Design decisions:

- One `Conversation` serves both tabs, the commands and both APIs. `Exchange.run` is the only answer loop, for a batch's
  cells too.
- When a document is converted, each page is an exchange of its own, so Stop, Resume and storage work as for any answer.
  `Turn.page_index` ties the pages to their message. Their Markdown is written from the answers, and never stored.
"""
