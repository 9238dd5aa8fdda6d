"""What a model may call itself and its maker, which a blind round must not show."""

import re
from collections.abc import Sequence

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.checkpoints.registry import find_entry

# An id such as gemma3:4b does not name its maker. If an id has any name of a row, the whole row is masked.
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
# An id may begin with one of these, which an answer has for other reasons.
_ORDINARY_WORDS = frozenset(("the", "our", "new", "base", "best", "chat", "final", "image", "local", "model", "vision"))


def names_of(exchange: Exchange) -> set[str]:
    """Return the names by which this answer's model and its maker could be known."""
    names = set(exchange.family.aliases if exchange.family else ())
    for model_id in _ids_of(exchange):
        names |= _names_in(model_id)
    return names


def _ids_of(exchange: Exchange) -> set[str]:
    """Return the name under which the model was chosen, and all that a listed name stands for."""
    if exchange.request is None:
        return set()
    ids = {exchange.request.model}
    if exchange.answer.started and exchange.answer.started.source:
        ids.add(exchange.answer.started.source)
    if entry := find_entry(exchange.request.model):
        ids.add(entry.id)
        if entry.server:
            ids.add(entry.server.served_as)
    return ids


def _names_in(model_id: str) -> set[str]:
    """Return the model's name, its first word, its owner on the hub, and the names that are known to go with them."""
    name = short_name(model_id)
    owner = model_id.partition("/")[0] if model_id.count("/") == 1 else ""
    words = re.findall("[a-z]+", f"{name} {owner}".lower())
    guesses = [*words[:1], " ".join(re.findall("[a-z0-9]+", owner.lower()))]
    names = {name, *(guess for guess in guesses if len(guess) > 2 and guess not in _ORDINARY_WORDS)}
    for related in _RELATED_NAMES:
        if any(each.lower() in words for each in related):
            names.update(related)
    return names


# What may follow a name and belongs to it, as in Qwen2.5-VL or Gemma 3n. A longer number, such as a year, does not.
_VERSION = r"(?:[\d-][A-Za-z\d_.-]{0,40}[A-Za-z\d]|\d| \d(?:\.\d)?[a-z]?\b(?![.,]?\d))?"


def mask_names(text: str, rivals: Sequence[Exchange]) -> str:
    """Return the text without the names of the round's models and makers, since models introduce themselves."""
    names = {name for rival in rivals for name in names_of(rival)}
    if not names:
        return text
    longest_first = sorted(names, key=len, reverse=True)
    any_name = "|".join(re.escape(name).replace(r"\ ", "[ -]?") for name in longest_first)
    return re.sub(rf"(?<![A-Za-z])(?:{any_name}){_VERSION}(?![A-Za-z])", "[name]", text, flags=re.IGNORECASE)
