"""Everything that differs between models. Importing this package does not import torch.

A family is a group of models with one architecture and one way of preprocessing, such as Qwen3-VL. The modules here
define what a family must provide, and each subpackage provides it for one family. Start with `family.py`.

Design decisions:

- A model has three independent aspects: how we know its layout (`Layout.basis`), whether we write its prompt
  (`Family.writes_prompt`), and what runs it (`Checkpoint.runner`). For the four families, all three are ours.
- A family's `Layout` is pure arithmetic. The tile view, the token count, the budget and the prompt all come from it,
  and tests check it against the real processors. Any other model's is measured by `other/probe.py`, which has no code
  for any one model.
- A turn is a sequence of text and media, in the order given. Molmo2's template moves all media to the front, so its
  text names them by number.
- A request carries the whole conversation. What the page displays never goes back into a prompt, and special-token
  strings in a message stay text.
"""
