"""The web page, built with Gradio.

`app.py` puts it together from a folder for each tab, the components in `parts/` that the tabs share, and the routes
and guards in `server/`.

These terms are used throughout:

- A *page* is one loading of the app in a browser, and a *tab* is Chat, Tiles, Compare or Batch.
- An *item* is an entry of the history: a chat, a comparison or a batch. It is *lost* if a page still shows it but the
  server no longer has it.
- A tab's *address* is the JSON that it sends with every event, to say which item it shows. It is not a URL.
- A *column* is a model with its settings. A chat has one, and a comparison has several.
- An *input* is a picture, a document's page or a video clip. A *mark* is a point, box or other shape on one.
- A *budget* limits an input's visual tokens. It is a number, "released" for the model's own default, or "auto" to let
  the app choose for the device.
- A model's *maker* is its publisher, who recommends sampling settings for it.

A `render_...` function returns HTML, or named pieces of it. A `draw_...` method returns updates for Gradio components.
"""
