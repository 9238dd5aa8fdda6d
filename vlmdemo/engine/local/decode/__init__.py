"""The decode step, which turns the latest token of each sequence into the logits of its next one.

There are three ways to take it, and `Decoder` chooses among them.

- The *plain* step calls transformers' own layers. It works for every model, and the others are checked against it.
- The *lean* step is our own forward pass, with far fewer operations. It also takes several sequences at once.
  For one sequence of a small model on a CPU, `single.py` has a still faster form of it.
- A *graph* is the lean step recorded as a CUDA graph, so that one launch replays all of its kernels.

A `Row` is one sequence's input to a step. A *cache row* is the place of a sequence in the model's `SharedCache`.

The lean step has a preallocated cache, fused projections, and attention that does not copy grouped keys. Adapters,
experts and unusual layers take the plain step, one sequence after another. A graph is checked and timed against the
lean step, and kept only if it is right and faster. cuDNN's attention is off, since it builds a plan for each length.
"""
