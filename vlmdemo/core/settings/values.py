"""The settings of the process, each declared once with its default.

A field that is `Annotated` with a kind can be written in the settings file, and for `Settings`, also as the variable
VLMDEMO_<NAME>. The other fields come from flags, or are worked out as the settings are read.
"""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import platformdirs

from vlmdemo.core.box_format import BOX_FORMAT_RULE, BOX_FORMATS
from vlmdemo.core.settings.kinds import (
    COUNT,
    LOGINS,
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    TEXT,
    URL,
    bounded_number,
    one_of,
    text_matching,
)

_KEY_VARIABLE = text_matching(
    r"[A-Z_][A-Z0-9_]*", "the name of the variable that holds the key", keep_case=True, is_secret=True
)
# A column is written as NAME,4bit,budget=N, so a comma or an equals sign would be ambiguous in a name.
_BOX_FORMAT = text_matching("|".join(BOX_FORMATS), BOX_FORMAT_RULE)
_MODEL_NAME = text_matching("[^,=]+", "text with no comma or =", keep_case=True)
_DEVICE = text_matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, mps, cuda or cuda:N")
_CACHE_SIZE = bounded_number(float, "a number, or 0 to keep nothing", allow_zero=True)


@dataclass(frozen=True)
class Server:
    """An OpenAI-compatible server that runs a model."""

    url: Annotated[str, URL] = field(repr=False)
    served_as: Annotated[str, TEXT]  # The model's name on that server.
    # "openai" is any server without vLLM's extensions. If this is empty, the server is asked which it is.
    api: Annotated[str, one_of("vllm", "openai")] = ""
    # The variable that holds the key. The key itself is never copied into any object of ours.
    key_env: Annotated[str, _KEY_VARIABLE] = ""
    timeout_s: Annotated[float, POSITIVE] = 120.0
    concurrency: Annotated[int, COUNT] = 8  # How many of a batch's requests are sent at once.
    price_in: Annotated[float | None, NOT_NEGATIVE] = None  # Dollars for a million tokens of prompt.
    price_out: Annotated[float | None, NOT_NEGATIVE] = None  # Dollars for a million tokens of answer.


@dataclass(frozen=True)
class ModelEntry:
    """A model as the settings file lists it."""

    name: Annotated[str, _MODEL_NAME]  # What visitors and `--model` call it. By default, its adapter or else its id.
    id: Annotated[str, TEXT]  # A hub id or a folder.
    revision: Annotated[str | None, TEXT] = None
    precision: Annotated[str | None, one_of("full", "4bit")] = None  # None leaves the choice to the visitor.
    adapter: Annotated[str | None, TEXT] = None  # The hub id or folder of a LoRA adapter.
    adapter_revision: Annotated[str | None, TEXT] = None
    like: Annotated[str | None, TEXT] = None  # A hub id or a folder whose processor and formats it shares.
    box_format: Annotated[str | None, _BOX_FORMAT] = None  # How its boxes are read, unless a request says.
    server: Server | None = None
    file: str | None = field(default=None, compare=False)  # The settings file, for a printed command's --settings.


@dataclass(frozen=True)
class Settings:
    """All settings. docs/settings.md describes them for users."""

    # Who can reach the page.
    host: str = "127.0.0.1"
    port: int | None = None  # None takes the first free one from 7860.
    share: bool = False  # Whether to open Gradio's public link.
    root_path: str = ""  # The sub-path at which a proxy serves the page.
    login: Annotated[tuple[tuple[str, str], ...], LOGINS] = field(default=(), repr=False)  # Names and passwords.
    login_is_shared: bool = False  # Many people use one login, so chats belong to a browser and not to the login.
    public: Annotated[bool, SWITCH] = False  # Anyone may use every listed model. A `login`, if set, still applies.

    # Which models there are.
    models: tuple[str, ...] = ()  # Those that --model named. `listed` says which are offered.
    entries: tuple[ModelEntry, ...] = ()  # The [[models]] tables of the settings file.
    found_file: str = ""  # The settings file, if nobody named it and it merely lay in the working folder.
    found_settings: tuple[str, ...] = ()  # What `found_file` sets, and no flag or variable overrides.

    # How they run.
    four_bit: Annotated[bool, SWITCH] = False
    device: Annotated[str, _DEVICE] = "auto"
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    memory_gb: Annotated[float | None, POSITIVE] = None  # The most that all loaded models may take together.
    four_bit_method: Annotated[str, one_of("auto", "int4", "nf4")] = "auto"  # auto is int4 on a CPU, and else nf4.
    # For the vision features and KV caches that all models keep for reuse. None is a tenth of the device's memory.
    cache_gb: Annotated[float | None, _CACHE_SIZE] = None
    work_ahead: Annotated[bool, SWITCH] = True  # Whether to prefetch: to load and prefill while the user types.
    cuda_graphs: Annotated[bool, SWITCH] = True
    bfloat16_tower: Annotated[bool, SWITCH] = False  # For a CPU. It is faster on some, and rounds more.
    stop_on_repeat: Annotated[bool, SWITCH] = True  # Whether to end an answer that has fallen into a loop.
    zero_gpu: bool = False  # Whether this is a Space on Hugging Face's ZeroGPU.
    video_reader: Annotated[str, one_of("pyav", "decord")] = "pyav"

    # What is stored.
    data_dir: Annotated[str, TEXT] = ""  # For votes, the history and added servers. Empty is the user's data folder.
    keep_prompts: Annotated[bool, SWITCH] = False  # Whether a vote in a comparison also stores its chat and media.
    history: Annotated[bool, SWITCH] = True  # Whether to store chats on disk. It needs a login, or `on_loopback`.
    history_gb: Annotated[float, POSITIVE] = 10  # For each login.
    keep_hours: Annotated[float, POSITIVE] = 24  # How long an idle visitor's uploads and unstored chats are kept.

    # Limits.
    max_file_mb: Annotated[float, POSITIVE] = 10_000  # Of one file.
    max_uploads_gb: Annotated[float, POSITIVE] = 50  # Of all visitors together.
    max_saved_mb: Annotated[float, POSITIVE] = 50  # Of a saved conversation, unpacked and without its media.
    max_megapixels: Annotated[float, POSITIVE] = 250
    max_pages: Annotated[int, COUNT] = 500  # Of those that are read from one document.
    max_minutes: Annotated[float, POSITIVE] = 240  # Of a video or an animation.
    max_attachments: Annotated[int, COUNT] = 100  # Of one message.
    max_prompt_chars: Annotated[int, COUNT] = 1_000_000
    max_answer_tokens: Annotated[int, COUNT] = 32_768
    max_queue: Annotated[int, COUNT] = 32  # Requests that wait for the device.
    max_running: Annotated[int, COUNT] = 64  # Requests that share the device. 1 takes them one at a time.
    decode_seconds: Annotated[float, POSITIVE] = 120  # The timeout for reading one picture, page or frame of a file.

    @property
    def listed(self) -> tuple[str, ...]:
        """The names of the models that the owner offers, with the default first.

        If there are none, the default is the catalog's choice for the device.
        """
        return self.models or tuple(entry.name for entry in self.entries)

    @property
    def data_folder(self) -> Path:
        return Path(self.data_dir or platformdirs.user_data_dir("vlmdemo")).expanduser()

    @property
    def servers_file(self) -> Path:
        """The file that remembers the model servers whose addresses were typed into the page."""
        if "data_dir" in self.found_settings:
            # `found_file` is not trusted to add servers, so the list of them is taken from the default folder.
            return Settings().data_folder / "servers.json"
        return self.data_folder / "servers.json"

    @property
    def is_private(self) -> bool:
        """Whether the page is meant for this machine's user alone, who may run any model."""
        return self.on_loopback and not (self.login or self.public)

    @property
    def shares_keys(self) -> bool:
        """Whether visitors from elsewhere may use the models that spend the owner's API keys."""
        return bool(self.login) or self.public

    @property
    def on_loopback(self) -> bool:
        """Whether only this machine can reach the page: its host is loopback, with no public link and no proxy."""
        # The host alone does not tell, since a public link's tunnel or a proxy brings others in through loopback.
        return is_loopback(self.host) and not (self.share or self.root_path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
