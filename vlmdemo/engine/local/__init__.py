"""Runs models on this machine's own device.

To follow a request, read these modules in order:

- `loop` takes a job from its caller, and wraps it in a `task`.
- `scheduler` decides when the task starts and when it takes a step. `admission` estimates the memory that it needs.
- `run` is the job itself, written as a generator of `steps`. It gets its model from the `pool`.
- `sequence` prefills the prompt, with the help of `encoding` and the caches in `reuse/`.
- `generation` loops from token to token. `decode/` computes each token's logits, and `sampling` chooses from them.

`task` defines the terms that the others share, such as request, prefetch, visitor and batch cell.

Design decisions:

- We drive the language model on embeddings, with explicit positions. `generate` would leave one conversation's state on
  the model, such as Qwen3-VL's `rope_deltas`, and could not stop between crops.
- Stop and other requests wait for one step, so steps are kept short: the tower takes one crop at a time, or up to eight
  on CUDA, and the prefill goes in chunks. Qwen3-VL's and Isaac's towers take a whole image, and Molmo2 prefills all its
  images at once, since they attend in both directions.
- A prefetch gives way to any request, and never downloads or unloads a model.
- An error ends only its own task. An answer's times are its own too: the steps of other answers are left out.
"""
