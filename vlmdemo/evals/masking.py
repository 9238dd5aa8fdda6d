"""Hides the names of models and their makers in answers that are shown blind, since models introduce themselves."""

import re
from collections.abc import Iterable, Sequence

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.checkpoints.registry import find_entry

# An id such as gemma3:4b does not name its maker. So if an id has one name of a group, the whole group is masked.
_RELATED_NAMES = (
    ("Gemma", "PaliGemma", "MedGemma", "Gemini", "Google", "Google DeepMind", "DeepMind"),
    ("GPT", "ChatGPT", "OpenAI"),
    ("Claude", "Anthropic"),
    ("Llama", "Meta", "Meta AI"),
    ("LLaVA", "Vicuna", "LMSYS"),
    ("Mistral", "Mistral AI", "Pixtral", "Ministral", "Magistral", "Le Chat"),
    ("Phi", "Microsoft"),
    ("Grok", "xAI"),
    ("Granite", "IBM"),
    ("Nemotron", "NVIDIA"),
    ("Aya", "Cohere"),
    ("LFM", "Liquid AI"),
    ("Qwen", "QVQ", "Tongyi", "Tongyi Qianwen", "Alibaba", "Alibaba Cloud", "通义千问", "阿里云"),
    ("InternVL", "InternLM", "OpenGVLab", "Shanghai AI Laboratory", "Shanghai AI Lab", "SenseTime", "书生"),
    ("MiniCPM", "OpenBMB", "ModelBest", "面壁智能"),
    ("GLM", "ChatGLM", "Zhipu", "Zhipu AI", "Z.ai", "智谱"),
    ("Kimi", "Moonshot", "Moonshot AI", "月之暗面"),
    ("DeepSeek", "深度求索"),
    ("ERNIE", "Baidu", "文心一言", "百度"),
    ("SmolVLM", "SmolLM", "Idefics", "Hugging Face"),
    ("Molmo", "OLMo", "Ai2", "AllenAI", "Allen Institute", "Allen Institute for AI"),
)
# An id may begin with one of these words, but an answer uses them in their ordinary sense, so they are not masked.
_ORDINARY_WORDS = frozenset(("the", "our", "new", "base", "best", "chat", "final", "image", "local", "model", "vision"))
_MIN_GUESSED_NAME_LENGTH = 3
_MATCHES_NOTHING = "(?!)"

# A version that may follow a name and is masked with it: the "2.5-VL" of Qwen2.5-VL, the "3" of Qwen3, or the " 3n"
# of Gemma 3n. A longer number after a space, such as a year, is no version.
_VERSION_SUFFIX = r"(?:[\d-][A-Za-z\d_.-]{0,40}[A-Za-z\d]|\d| \d(?:\.\d)?[a-z]?\b(?![.,]?\d))?"


def mask_names(text: str, exchanges: Sequence[Exchange]) -> str:
    """Return the text with "[name]" in place of each name of these exchanges' models and their makers."""
    names = {name for exchange in exchanges for name in _collect_names(exchange)}
    return re.sub(_make_pattern(names), "[name]", text, flags=re.IGNORECASE)


def make_names_pattern(model_ids: Iterable[str] = (), aliases: Iterable[str] = ()) -> str:
    """Return the pattern of what `mask_names` masks for these models. It ignores case, and JavaScript reads it too."""
    names = set(aliases)
    for model_id in model_ids:
        names |= _find_model_names(model_id)
    return _make_pattern(names)


def _make_pattern(names: Iterable[str]) -> str:
    # The longest go first, so that "Moonshot" does not cut "Moonshot AI" short.
    longest_first = sorted(names, key=lambda name: (-len(name), name))
    if not longest_first:
        return _MATCHES_NOTHING
    # Where a name has a space, an answer may have a hyphen or nothing: "Hugging Face" or "HuggingFace".
    any_name = "|".join(re.escape(name).replace(r"\ ", "[ -]?") for name in longest_first)
    return rf"(?<![A-Za-z])(?:{any_name}){_VERSION_SUFFIX}(?![A-Za-z])"


def _collect_names(exchange: Exchange) -> set[str]:
    """Return the names by which this answer's model and its maker could be known."""
    names = set(exchange.family.aliases if exchange.family else ())
    if exchange.request is None:
        return names
    names |= _find_model_names(exchange.request.model)
    started = exchange.answer.started
    if started and started.source:  # What a name from the settings file stood for when the model answered.
        names |= _derive_names(started.source)
    return names


def _find_model_names(model: str) -> set[str]:
    """Return the names by which a model could introduce itself, given its id or its name in the settings."""
    entry = find_entry(model)
    if entry is None:
        return _derive_names(model)
    # A model cannot know what the settings call it, which may be any word, such as "small".
    names = _find_related_names(model) | _derive_names(entry.id)
    if entry.server:
        names |= _derive_names(entry.server.served_as)
    return names


def _derive_names(model_id: str) -> set[str]:
    """Return the model's name, its first word, its owner on the hub, and the names that are known to go with them."""
    name = short_name(model_id)
    is_hub_id = model_id.count("/") == 1
    owner = model_id.partition("/")[0] if is_hub_id else ""
    words = _split_words(f"{name} {owner}")
    first_word = words[0] if words else ""
    spaced_owner = " ".join(re.findall("[a-z0-9]+", owner.lower()))  # "meta-llama" becomes "meta llama".

    names = {guess for guess in (first_word, spaced_owner) if not _is_ordinary_word(guess)}
    if not (name.isalpha() and _is_ordinary_word(name)):  # A short name with a digit, such as o3, is no word.
        names.add(name)
    return names | _find_related_names(f"{name} {owner}")


def _find_related_names(text: str) -> set[str]:
    """Return each known group of names, of which the text has one as a word."""
    words = _split_words(text)
    names: set[str] = set()
    for related_names in _RELATED_NAMES:
        if any(related.lower() in words for related in related_names):
            names.update(related_names)
    return names


def _split_words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def _is_ordinary_word(word: str) -> bool:
    return len(word) < _MIN_GUESSED_NAME_LENGTH or word.lower() in _ORDINARY_WORDS
