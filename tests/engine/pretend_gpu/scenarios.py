"""What runs in the pretend GPU's process. Each returns plain data for a test to judge."""

from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import torch

from tests.engine.pretend_gpu import cuda, tensors
from tests.engine.test_together import loaded
from tests.support import CAT, ask, assistant, collect, request, user
from vlmdemo.cli import main
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Attention
from vlmdemo.engine.checkpoints import use_entries
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode import checks
from vlmdemo.engine.local.decode.graph import GraphStep


def engine_on(capability=cuda.L4, count=1, free_bytes=24 * 10**9, **settings):
    vars(cuda.card).update(capability=capability, count=count, free_bytes=free_bytes)
    settings = Settings(stop_on_repeat=False, **settings)
    use_entries(settings.entries)
    checks.measure_seconds = lambda step, rows: not isinstance(step, GraphStep)  # times mean nothing here
    return Engine(settings)


def conversation(engine, model, clip, four_bit=False):
    """Every kind of request, on whatever device the engine has. The first is long enough to record a graph."""
    options, question = {"four_bit": four_bit, "budget": 64}, user("What?", CAT)
    first = ask(engine, model, question, **options, max_new_tokens=40)
    method = engine.pool.models[-1].decoder.method
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5, "seed": 1}
    answers = {
        "image": first,
        "follow-up": ask(engine, model, question, assistant(first.text), user("Why?"), **options),
        "sampled": ask(engine, model, question, **options, **sampling),
        "video": ask(engine, model, user("When?", clip), **options | {"budget": 400}, pruning=0.5),
    }
    events = engine.compute_attention(request(model, question, **options), first.token_ids[:2])
    (attention,) = (event for event in events if isinstance(event, Attention))
    return answers, method, attention


def converse(model, clip, four_bit=False, **machine):
    return conversation(engine_on(**machine), model, clip, four_bit)


def answer(model, four_bit=False, **machine):
    """With the devices that the weights are on."""
    engine = engine_on(**machine)
    answered = ask(engine, model, user("What?", CAT), budget=64, four_bit=four_bit)
    return answered, {str(weight.device) for weight in engine.pool.models[-1].network.model.parameters()}


def answer_text(model, **options):
    return ask(engine_on(), model, user("What?", CAT), **options).text


def cost_of_a_step(model, step, rows=1, **options):
    """The operations and the syncs from one token to the next, by name."""
    reason = "it was asked for" if step == "plain" else None
    with patch("vlmdemo.engine.local.decode.decoder.why_not_lean", lambda network: reason):
        loop = loaded(engine_on(cuda_graphs=step == "graph"), model)
    loop.engine.pool.models[-1].network.prompter.stop_ids = set()  # or a sampled row may end before the step
    options |= {"max_new_tokens": 60, "seed": 1}
    tasks = [loop.send(request(model, user("Hi" * at), **options), str(at)) for at in range(1, rows + 1)]
    loop.until(lambda: len(tasks[-1].answer.tokens) > 40)
    before = Counter(tensors.operations), Counter(tensors.syncs)
    assert len(loop.scheduler.step()) == rows
    assert loop.engine.pool.models[-1].decoder.method == step
    return tensors.operations - before[0], tensors.syncs - before[1]


def over_the_cache_limit(model, **settings):
    """The tokens that a follow-up reuses, and those of the first prompt."""
    engine, question = engine_on(**settings), user("What?", CAT)
    engine.pool.cache_limit_bytes = 20_000
    first = ask(engine, model, question)
    second = ask(engine, model, question, assistant(first.text), user("Why?"))
    return second.started.reused_tokens, first.started.visual_tokens, torch.backends.cuda.cudnn_sdp_enabled()


def evaluate(expression):
    here, there = torch.arange(3.0), torch.arange(3.0, device="cuda")
    result = eval(expression, {"torch": torch, "cpu": here, "gpu": there})
    return str(result.device), result.tolist()


def replayed():
    """A captured step's result once its input has changed, and how often its Python has run."""
    graph, number, runs = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda"), []
    with torch.cuda.graph(graph):
        result = runs.append(1) or number * 2 + torch.arange(2, device="cuda")
    number.fill_(5)
    graph.replay()
    return result.tolist(), len(runs)


def capture_a_read():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        return torch.ones(1, device="cuda").item()


def answer_with_positions_left_on_the_cpu(model):
    on_the_cpu = lambda network, positions: positions.cpu()  # noqa: E731
    with patch("vlmdemo.families.network.Network.to_position_ids", on_the_cpu):
        return collect(engine_on().answer(request(model, user("Hi"))))


def command(*arguments):
    vars(cuda.card).update(capability=cuda.L4, count=1, free_bytes=24 * 10**9)
    with redirect_stdout(StringIO()) as printed:
        return main(arguments), printed.getvalue()
