"""Runs jobs on Hugging Face's ZeroGPU, which lends a GPU to a forked worker process for one *call* at a time.

That has three consequences:

- The models are loaded before the page is launched, and no other can be loaded later.
- All that goes to the worker or comes back is pickled.
- A visitor's daily quota limits both the seconds and the number of calls. So the inputs are preprocessed before the
  call, a call does as much as it can, and its work ends before the platform would kill the worker.

`backend` runs in the page's process and `worker` on the GPU. `call` says what passes between them, and for how long.

The speeds from which a call's seconds are estimated are guesses. The platform's limit on calls, and the lifetime of the
visitor's token to which a call is charged, are not known. The tests use the real `spaces` package with a stand-in
scheduler and the pretend GPU.
"""
