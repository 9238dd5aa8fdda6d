"""The settings and their defaults."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Server:
    """An OpenAI-compatible server that runs a model."""

    url: str = field(repr=False)
    served_as: str
    api: str = ""  # vllm, or openai for a server without vLLM's extensions; empty: the server is asked
    key_env: str = ""  # the variable that holds the key, which is never copied into any object of ours
    timeout_s: float = 120.0
    concurrency: int = 8  # of a batch's requests
    price_in: float | None = None  # dollars for a million tokens
    price_out: float | None = None


@dataclass(frozen=True)
class ModelEntry:
    """A model as the owner lists it."""

    name: str  # what visitors and `--model` call it
    id: str
    revision: str | None = None
    precision: str | None = None  # full or 4bit; None leaves it to the visitor
    adapter: str | None = None
    adapter_revision: str | None = None
    server: Server | None = None
    file: str | None = field(default=None, compare=False)  # the settings file, as a command should name it


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int | None = None  # None: the first free one from 7860
    share: bool = False  # through Gradio's public link
    public: bool = False  # the owner lets anyone use every listed model, with no login
    root_path: str = ""  # the sub-path at which a proxy serves the page
    login: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # names and passwords
    login_is_shared: bool = False  # strangers get one password, so each browser has a history of its own
    models: tuple[str, ...] = ()  # as named by flags
    entries: tuple[ModelEntry, ...] = ()
    found_file: str = ""  # the settings file, if nobody named it and it merely lay in the working folder
    found_settings: tuple[str, ...] = ()  # those of that file's settings that no flag or variable overrides
    four_bit: bool = False
    device: str = "auto"
    dtype: str = "auto"
    memory_gb: float | None = None  # a cap on what loaded models may take together
    four_bit_method: str = "auto"  # int4 on a CPU, nf4 elsewhere
    cache_gb: float | None = None  # for all models together; None: a tenth of the device's memory
    work_ahead: bool = True
    cuda_graphs: bool = True
    stop_on_repeat: bool = True
    zero_gpu: bool = False
    video_reader: str = "pyav"
    data_dir: str = ""  # for votes, the history and added servers; empty: the user's data folder
    history: bool = True  # in the data folder, for a login or on loopback
    history_gb: float = 10  # for each login
    keep_prompts: bool = False  # whether a vote also stores its conversation, media included
    keep_hours: float = 24  # for which an idle visitor's chat and files stay

    max_file_mb: float = 10_000
    max_uploads_gb: float = 50  # of all visitors together
    max_saved_mb: float = 50  # of a saved conversation, unpacked and without its media
    max_megapixels: float = 250
    max_pages: int = 500
    max_minutes: float = 240
    max_attachments: int = 100
    max_prompt_chars: int = 1_000_000
    max_answer_tokens: int = 32_768
    max_queue: int = 32
    max_running: int = 64  # requests that share the device; 1 takes them one at a time
    decode_seconds: float = 120  # for one picture, page or frame

    @property
    def listed(self) -> tuple[str, ...]:
        """The owner's models, the default first."""
        return self.models or tuple(entry.name for entry in self.entries)

    @property
    def data_folder(self) -> Path:
        return Path(self.data_dir or platformdirs.user_data_dir("vlmdemo")).expanduser()

    @property
    def servers_file(self) -> Path:
        """Return the file that remembers the servers that were added by their address."""
        # A file that nobody named may not name a server, so it may not point to a list of them either.
        folder = Settings().data_folder if "data_dir" in self.found_settings else self.data_folder
        return folder / "servers.json"

    @property
    def is_private(self) -> bool:
        """Return whether the server is meant for this machine's user alone, who may run any model."""
        return self.on_loopback and not (self.login or self.public)

    @property
    def shares_keys(self) -> bool:
        """Return whether visitors from elsewhere may use the models that spend the owner's API keys."""
        return bool(self.login) or self.public

    @property
    def on_loopback(self) -> bool:
        """Whether only this machine can reach the page. A tunnel or a proxy brings others in through loopback."""
        return is_loopback(self.host) and not (self.share or self.root_path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
