"""Every row of the options table reaches every interface, and no stored data changes while it is unset.

Nothing here needs an edit for a new option: it gets a value by its type, and each interface must then carry it.
"""

import json
import shlex
import zipfile
from dataclasses import fields
from functools import partial

import gradio as gr
import pytest
import torch
from gradio_client import Client

import vlmdemo
from tests.chat.test_saved import opened, stored
from tests.option_values import OPTION_VALUES, make_column, make_shared
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, collect, tags, talk, user
from tests.ui.pages import Server
from vlmdemo.api import python
from vlmdemo.api.batches import make_batch
from vlmdemo.api.completions import CompletionRequest, build_conversation
from vlmdemo.chat.column import COLUMN_OPTIONS, Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.export.script import make_script
from vlmdemo.chat.record import make_answer_record, read_recorded_options
from vlmdemo.cli.arguments import parse_arguments
from vlmdemo.core.options import OPTIONS, SAMPLING_OPTIONS, SHARED_OPTIONS, Options, explain_ignored_sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Closer
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.remote.body import build_request_body
from vlmdemo.evals.arena.ratings import identify_contestant
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.families.request import Request
from vlmdemo.ui.parts.controls.column_editor import apply_edit, render_editor
from vlmdemo.ui.parts.controls.controls import make_control_values, read_options
from vlmdemo.ui.server.call_limiter import CallLimiter
from vlmdemo.ui.server.endpoints import add_endpoints

SETTINGS = Settings(device="cpu")

EVERY = {option.name for option in OPTIONS}
SHARED = {option.name for option in SHARED_OPTIONS}
PER_COLUMN = {option.name for option in COLUMN_OPTIONS.values()}
SAMPLING = {option.name for option in SAMPLING_OPTIONS} | {"seed"}


class Engine(ScriptedEngine):
    """It also runs batches, and takes a closer look when it is asked to, after which it keeps the first answer."""

    def load(self, request):
        yield from ()

    def answer(self, request):
        events = list(super().answer(request))
        if request.options.closer:
            yield Closer((collect(events), collect(events)), 0, 0)
        yield from events


def converse(values):
    """Return an answered chat. Each option is set both in its column and in the shared options, where it can be."""
    return talk(Conversation([make_column(values)], make_shared(values)), Engine(), user("What?", CAT))


def write_flags(values):
    options = [option for option in OPTIONS if option.name in values]
    return [option.flag if option.is_switch else f"{option.flag}={values[option.name]}" for option in options]


# These interfaces take values in, and return the `Options` that come out at their other end.


def ask_command(values, fixture):
    return parse_arguments(["ask", "What?", str(CAT), *write_flags(values)])[0].options


def batch_command(values, fixture):
    return parse_arguments(["batch", "in", "--out", "out", *write_flags(values)])[0].options


def python_chat(values, fixture):
    engine = fixture("python_engine")
    vlmdemo.Chat(QWEN, **values).ask("What?", CAT)
    return engine.requests[-1].options


def python_side_by_side(values, fixture):
    engine = fixture("python_engine")
    vlmdemo.side_by_side("What?", CAT, columns=[QWEN], **values)
    return engine.requests[-1].options


def chat_endpoint(values, fixture):
    client, engine = fixture("endpoints")
    client.predict("What?", **values, api_name="/chat")
    return engine.requests[-1].options


def compare_endpoint(values, fixture):
    client, engine = fixture("endpoints")
    client.predict("What?", [QWEN], **values, api_name="/compare")
    return engine.requests[-1].options


def openai_route(values, fixture):
    body = dict(values, model=QWEN)
    body["max_tokens"] = body.pop("max_new_tokens")
    body["messages"] = [{"role": "system", "content": body.pop("system")}, {"role": "user", "content": "What?"}]
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": json.loads(body.pop("fields"))}}
    request = CompletionRequest.model_validate_json(json.dumps(body))
    return build_conversation(request, fixture("tmp_path"), SETTINGS, "").shared


def page_controls(values, fixture):
    shown = make_control_values(Options(**values), SETTINGS)
    components = fixture("server").tabs["chat"].control_components
    return read_options({name: value for name, value in shown.items() if name in components}, SETTINGS)


def column_editor(values, fixture):
    conversation = Conversation([Column(QWEN)], Options())
    html = render_editor(conversation, [], range(1, 3), False, False)
    controls = {attributes.get("data-pick") for _, attributes in tags(html)}
    for name, option in COLUMN_OPTIONS.items():
        if f"{name} 0" in controls:
            apply_edit(conversation, f"{name} 0", str(values[option.name]), range(1, 3))
    return conversation.columns[0].merge_options(Options())


def column_spec(values, fixture):
    return Column.parse(make_column(values).spec).merge_options(Options())


def record(values, fixture):
    return Options(**read_recorded_options(make_answer_record(converse(values).get_exchange(0))))


def repeat_command(values, fixture):
    return parse_arguments(shlex.split(make_command(converse(values).threads[0]))[1:])[0].options


def save_and_reopen(values, fixture):
    folder = fixture("tmp_path")
    return opened(stored(converse(values), folder / "chat.vlmdemo"), folder)


def saved_shared_options(values, fixture):
    return save_and_reopen(values, fixture).shared


def saved_column(values, fixture):
    return save_and_reopen(values, fixture).columns[0].merge_options(Options())


def saved_request(values, fixture):
    return save_and_reopen(values, fixture).get_exchange(0).request.options


def saved_answer(values, fixture):
    return save_and_reopen(values, fixture).get_exchange(0).answer.started.options


# These make something of the values that cannot be read back. An option arrives if setting it changes the result.


def batch_key(values, fixture):
    folder = fixture("tmp_path_factory").mktemp("batch")
    (folder / "in").mkdir()
    (folder / "in" / CAT.name).write_bytes(CAT.read_bytes())
    unset = ["task", "metric", "limit", "encoding", "map", "files", "label_format", "date_order"]
    unset += ["judge", "criteria", "reference", "title", "note"]
    arguments = {"prompts": ["What?"], "sweep": False} | dict.fromkeys(unset)
    batch = make_batch(folder / "in", folder / "out", [make_column(values)], make_shared(values), arguments)
    list(batch.run(Engine(), SETTINGS))
    return batch.lines[0]["key"]


def contestant(values, fixture):
    votes = VoteStore(Settings(data_dir=str(fixture("tmp_path"))))
    votes.add(converse(values), "tie", None)
    return identify_contestant(votes.read_all()[-1]["columns"][0])


def server_body(values, fixture):
    fixture("listing")({"name": "far", "id": QWEN, "url": fixture("fake_server").url, "api": "vllm"})
    return build_request_body(resolve("far"), Request("far", (user("What?"),), Options(**values)), [], 8, print)


def openai_script(values, fixture):
    return make_script("openai", converse(values).get_exchange(0)).source


def transformers_script(values, fixture):
    return make_script("transformers", converse(values).get_exchange(0)).source


def sampled_tokens(values, fixture):
    sampler = Sampler(Options(**values))
    logits = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    tokens = []
    for _ in range(100):
        tokens.append(int(sampler(logits)))
        sampler.accept(tokens[-1])
    return tokens


def find_changes(make_result, values, fixture):
    """Return options that have only those of the values which change the result, each tried by itself."""
    sampling = {"temperature": 1.0, "seed": 0}  # Greedy decoding would ignore some of the options.
    usual = make_result(sampling, fixture)
    changing = [name for name in values if make_result(sampling | {name: values[name]}, fixture) != usual]
    return Options(**{name: values[name] for name in changing})


# Each interface, with the options that it must carry.
INTERFACES = {
    ask_command: SHARED,
    batch_command: SHARED,
    python_chat: SHARED,
    python_side_by_side: SHARED,
    chat_endpoint: SHARED,
    compare_endpoint: SHARED,
    openai_route: SHARED - {"pruning", "trim", "closer"},
    page_controls: SHARED - {"box_format"},  # Its control is under the answer.
    column_editor: PER_COLUMN,
    column_spec: PER_COLUMN,
    record: EVERY,
    repeat_command: SHARED,
    saved_shared_options: SHARED,
    saved_column: PER_COLUMN,
    saved_request: EVERY,
    saved_answer: EVERY,
    partial(find_changes, batch_key): EVERY - {"box_format", "frames"},  # The input is a picture.
    partial(find_changes, contestant): PER_COLUMN - {"seed"},
    partial(find_changes, server_body): SAMPLING | {"system", "fields"},
    partial(find_changes, openai_script): EVERY - {"pruning", "trim", "closer", "box_format", "frames"},
    partial(find_changes, transformers_script): EVERY - {"pruning", "trim", "closer", "box_format", "frames"},
    partial(find_changes, sampled_tokens): SAMPLING,
}


def name_interface(interface):
    return (interface.args[0] if isinstance(interface, partial) else interface).__name__


@pytest.fixture
def python_engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(python, "_get_engine", lambda: engine)
    monkeypatch.setattr(python, "_get_settings", lambda: SETTINGS)
    return engine


@pytest.fixture(scope="module")
def server():
    return Server()


@pytest.fixture(scope="module")
def endpoints(server):
    with gr.Blocks(analytics_enabled=False) as page:
        add_endpoints(server.engine, server.picker, SETTINGS, CallLimiter(4))
    _, address, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False)
    client = Client(address, verbose=False, analytics_enabled=False)
    yield client, server.engine
    client.close()
    page.close(verbose=False)


@pytest.mark.parametrize("interface", INTERFACES, ids=name_interface)
def test_every_option_is_carried_through_every_interface(interface, request):
    assert {field.name for field in fields(Options)} == EVERY
    values = {name: value for name, value in OPTION_VALUES.items() if name in INTERFACES[interface]}
    assert all(value != getattr(Options(), name) for name, value in values.items())
    arrived = interface(values, request.getfixturevalue)
    assert {name: getattr(arrived, name) for name in values} == values


def test_an_option_that_is_unset_changes_nothing_that_is_stored_or_sent(request, tmp_path):
    """Files and servers already hold or expect these, so a new option must leave them as they are."""
    fixture = request.getfixturevalue
    sampling = {"temperature": 0.5, "seed": 1}
    assert batch_key({}, fixture) == "31a49b1576d8d6e215940bc0"
    several_options = sampling | {"top_k": 5, "trim": True, "prompt_template": "Say: {prompt}"}
    assert batch_key(several_options, fixture) == "c39044ef1cd8eeb15520545e"
    assert contestant(sampling, fixture) == (QWEN, "float32, budget 256, temperature 0.5")
    assert list(server_body(sampling, fixture)["extra_body"]) == ["top_k", "repetition_penalty", "skip_special_tokens"]

    assert "greedy: top-k and top-p apply" in explain_ignored_sampling(Options(top_k=5))

    chat = converse(sampling)
    assert list(make_answer_record(chat.get_exchange(0)))[-14:] == [
        *("device", "budget", "pruning", "trim", "system", "wording", "fields"),
        *("temperature", "top_p", "top_k", "presence_penalty", "seed", "max_new_tokens", "versions"),
    ]
    with zipfile.ZipFile(stored(chat, tmp_path / "chat.vlmdemo")) as archive:
        content = json.loads(archive.read("conversation.json"))
    (column,) = content["columns"]
    (exchange,) = column["exchanges"]
    in_both = {"budget", "system", "temperature", "top_p", "top_k", "presence_penalty", "seed", "pruning"}
    in_both |= {"trim", "closer"}
    assert column.keys() == in_both | {"model", "four_bit", "prompt", "exchanges", "earlier"}
    for options in (content["shared"], exchange["asked"]["options"], exchange["made"]["options"]):
        assert options.keys() == in_both | {"max_new_tokens", "fields", "wording"}
