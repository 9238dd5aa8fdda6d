"""Runs models on this machine's own device.

To follow a request, read these modules in order:

- `loop` takes a job from its caller, and wraps it in a `task`.
- `scheduler` decides when the task starts and when it takes a step. `admission` estimates the memory that it needs.
- `run` is the job itself, written as a generator of `steps`. It gets its model from the `pool`.
- `sequence` prefills the prompt, with the help of `encoding` and the caches in `reuse/`.
- `generation` loops from token to token. `decode/` computes each token's logits, and `sampling` chooses from them.

`task` defines the terms that the others share, such as request, prefetch, visitor and batch cell.
"""
