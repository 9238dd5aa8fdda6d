"""What runs in the pretend GPU's process. Each returns plain data for a test to judge."""

import gc
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.engine.pretend_gpu import cuda, tensors
from tests.engine.test_together import loaded
from tests.support import CAT, ask, assistant, collect, request, user
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Attention
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode import checks
from vlmdemo.engine.local.decode.batched import forward_on_shared_cache
from vlmdemo.engine.local.decode.graph import GraphStep
from vlmdemo.engine.local.sizes import add_working_room, estimate_kv_bytes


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


def drop_the_other_models_graph(model, other_model, how):
    """Return the tokens and the step of one model, before and after another model has lost its graph."""
    engine = engine_on()

    def answer_at_length(name, text="Hi"):
        answered = ask(engine, name, user(text), max_new_tokens=50)
        return answered.token_ids, engine.pool.models[-1].decoder.method

    answer_at_length(other_model)
    before = answer_at_length(model)
    if how == "longer prompt":
        answer_at_length(other_model, "x" * 1200)
    elif how == "unloading":
        engine.pool.keep_most_recent(1)
    else:
        with patch.object(checks, "measure_seconds", lambda step, rows: isinstance(step, GraphStep)):
            answer_at_length(other_model, "x" * 520)
    gc.collect()
    return before, answer_at_length(model)


def spoil_a_capture(model):
    """Return the step that decoding falls back to, and the stream that is then current."""
    engine = engine_on()
    with patch.object(cuda.state, "spoils_captures", True):
        ask(engine, model, user("Hi"), max_new_tokens=40)
    return engine.pool.models[-1].decoder.method, cuda.state.stream


def measure_attention_error():
    """Return how far a batched bfloat16 attention with large scores is from the exact one."""
    generator = torch.Generator().manual_seed(0)
    queries = (4 * torch.randn(1, 2, 4, 64, generator=generator)).bfloat16()
    buffer = (4 * torch.randn(2, 1, 2, 300, 64, generator=generator)).bfloat16()
    exact = torch.nn.functional.scaled_dot_product_attention(queries.float(), *buffer.float())

    def forward(tokens, positions, attend):
        return attend(0, queries.cuda(), buffer[:, :, :, -1].transpose(0, 1).cuda(), 1 / 8)

    inputs = torch.tensor([[0], [0], [299]], device="cuda")
    attended = forward_on_shared_cache(SimpleNamespace(forward=forward), [buffer.cuda()], inputs, 300)
    return float((attended.cpu().float() - exact[0]).norm() / exact.norm())


def ask_with_room_for(model, room_tokens, prompt_tokens, count):
    """Load the model, leave so much room on each card, and return how a prompt of about this length ends."""
    engine = engine_on(count=count)
    ask(engine, model, user("Hi"))
    engine.pool.trim_caches(0)
    cuda.card.free_bytes = estimate_kv_bytes(resolve(model), engine.device, room_tokens)
    try:
        return ask(engine, model, user("x" * prompt_tokens)).finish
    except UserError as error:
        return str(error)


def run_two_with_room_for_one(model):
    """Return how many of two requests start, if each of two cards has room for one of them."""
    loop = loaded(engine_on(count=2), model)
    pool = loop.engine.pool
    pool.trim_caches(0)
    weights_bytes = pool.models[-1].weights_bytes
    working_bytes = add_working_room(weights_bytes) - weights_bytes
    cuda.card.free_bytes = working_bytes + estimate_kv_bytes(resolve(model), pool.device, 1500)
    for visitor in "ab":
        loop.send(request(model, user("Hi"), max_new_tokens=1000), visitor)
    return len(loop.scheduler.running)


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
