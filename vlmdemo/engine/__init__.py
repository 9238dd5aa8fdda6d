"""Runs models. `engine.Engine` is the entry point, and `answer` defines the events that it yields.

`checkpoints/` finds out what a model's name stands for. A request is then checked and becomes a `job.Job`, which one of
three backends runs: `local/` on this machine's device, `zerogpu` on a GPU that Hugging Face lends, or `remote/` on a
server.
"""
