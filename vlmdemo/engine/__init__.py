"""Runs models. `engine.Engine` is the entry point, and `answer` defines the events that it yields.

`checkpoints/` finds out what a model's name stands for. A request is then checked and becomes a `job.Job`, which one of
three backends runs: `local/` on this machine's device, `zerogpu/` on a GPU that Hugging Face lends, or `remote/` on a
server.

These terms come from `vlmdemo.families`, and are used throughout:

- A *family* is a group of models with one architecture, and a *release* is a model in our catalog. Any model outside
  the known families belongs to `OTHER`. Its layouts are measured or unknown (`Layout.basis`), we do not
  build its prompt (`Family.writes_prompt`), and our own decoder cannot run it (`Checkpoint.runner`).
- An input's *layout* says how a model cuts it into visual tokens. The model's *geometry* holds the rules for that,
  and to *plan* inputs is to compute their layouts. The *budget* is the most visual tokens that one input may take.
- `Layout.visual_tokens` counts an input's tokens before a video is pruned, and `Visual.tokens` counts them after.
- A *group* is the frames of a video that share their visual tokens. A picture counts as one group.
- A prompt's *bidirectional prefix* is its leading tokens, if some of them attend to later ones, as Molmo2's visual
  tokens do. They must be computed together.
- A turn's *task* is a preset question, such as Detect or Count. The class `Task` in `local/` is a scheduled job.

A request's *fields* are the names or the schema of a JSON object that the answer must be.

Design decisions:

- An answer carries what made it. Its `Started` event has the resolved options and the layouts, so showing or opening it
  needs no model.
- The budget "auto" depends on the task (`reading_budget.py`). Answers, prefetches and the tile view all ask
  `Engine.choose_budget`, so that they agree.
"""
