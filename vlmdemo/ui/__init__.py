"""The web page, built with Gradio.

`app.py` puts it together from a folder for each tab, the components in `parts/` that the tabs share, and the routes
and guards in `server/`.

These terms are used throughout:

- A *page* is one loading of the app in a browser, and a *tab* is Chat, Tiles, Compare or Batch.
- An *item* is an entry of the history: a chat, a comparison or a batch. It is *lost* if a page still shows it but the
  server no longer has it. It is *listed* in the history dialog, and stored, once it has been used. Setting
  `item.updated` marks it as used. A direct call of `History.save` does so, but the save that ends a locked change
  does not, except for an item's first draft.
- A tab's *address* is the JSON that it sends with every event, to say which item it shows. It is not a URL.
- A *column* is a model with its settings. A chat has one, and a comparison has several.
- An *exchange* is a question with one column's answer, and a *thread* is all of a column's exchanges. A *cell* is the
  place of one such answer in a transcript or a batch.
- A *turn* is a question with all its answers, and `turn` is its index. The class `Turn` is a single message.
- An answer's `started` records its model, prompt, options and visuals, and is None until those are known. Its `finish`
  says why it ended, and is None until then. `engine/answer.py` defines both.
- A *task* is a standard kind of question, such as Describe or Point. *Fields* ask for named values instead of prose.
- An *input* is a picture, a document's page or a video clip. A *mark* is a point, box or other shape on one.
  The `inputs` of a listener or a tab are Gradio's: the components whose values an event sends.
- A *family* is a line of models that *tile* an input in the same way: they cut it into *crops*, and those into visual
  tokens. To *plan* is to compute that layout from a model's *geometry*, which is its preprocessing settings. A *visual*
  is an input with its layout. *Pruning* drops some of a video's tokens.
- The *tile view* shows the tiling beside the chat. The Tiles tab is separate, and compares the families.
- A *budget* limits an input's visual tokens. It is a number, "released" for the model's own default, or "auto" to let
  the app choose for the device.
- An *offer* is a `ModelInfo`: a model that a visitor may choose, with its sizes and its licence.
- A model's *maker* is its publisher, who recommends sampling settings for it.
- A *private* server can be reached only from this machine, has no login, and was not started with `--public`.
- *The owner* is whoever started the server. A variable named `owner` is the name under which any history is kept.
- *ZeroGPU* is the Hugging Face service that lends a Space a GPU for one call at a time.

A `render_...` function returns HTML, or named pieces of HTML and text. A `draw_...` method returns updates for Gradio
components.

Design decisions:

- The browser owns what is being typed (`parts/message_box/drafts.js`). The server asks for a change, such as taking out
  what was sent, and never writes to the box.
- A request runs with what its own tab shows. Each event carries its item's id and revision, and the tab's controls,
  model and draft.
- The transcript and the selector are our own `gr.HTML` components. Gradio's chatbot swallows tags that models write,
  such as `<polygon>`, and fetches the images that an answer names. Ours renders Markdown on the server, with neither.
- An answer's HTML goes in pieces, of which Gradio sends those that differ. A clip's player has the same HTML in every
  redraw, so that it plays on.
- Scripts and styles load in the order that `assets.py` gives. A component's own script runs after those.
- Heights come from `--screen`, never from `vh`. In a frame that is resized to its content, the two would chase each
  other.
"""
