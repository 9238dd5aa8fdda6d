import json
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
from PIL import Image

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Answer
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Clip, Picture, Timeline, open_media

ROOT = Path(__file__).parents[1]
DATA, EXAMPLES = ROOT / "tests" / "data", ROOT / "assets" / "examples"
CAT, COFFEE = EXAMPLES / "chelsea.png", EXAMPLES / "coffee.png"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_500M = "HuggingFaceTB/SmolVLM-500M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def user(text, *paths):
    return Turn.from_user(text, tuple(item for path in paths for item in open_media(path)))


def assistant(text):
    return Turn.from_assistant(text)


def request(model, *turns, four_bit=False, **options):
    return Request(str(model), turns, Options(**{"max_new_tokens": 8} | options), four_bit)


def collect(events):
    answer = Answer()
    for event in events:
        answer.add(event)
    return answer


def ask(engine, model, *turns, **options):
    return collect(engine.answer(request(model, *turns, **options)))


def token_ids(answer):
    return [token.id for token in answer.tokens]


def write_settings(path, *models, **others):
    def lines(table):
        return "".join(f"{name} = {json.dumps(value, default=str)}\n" for name, value in table.items())

    path.write_text(lines(others) + "".join(f"[[models]]\n{lines(model)}" for model in models))
    return path


def picture_of(size):
    """A description alone, for tests of arithmetic."""
    return Picture(Path("picture.png"), "", size, (), None)


def clip_of(size, fps, count):
    return Clip(Path("clip.mp4"), "", size, (), Timeline(fps, count), None)


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def numbered_frame(number, size=(160, 96)):
    """Ten black or white bars spell the number, so that it survives any codec."""
    bars = np.array([[255 * (number >> bit & 1) for bit in range(10)]], dtype=np.uint8)
    return Image.fromarray(bars).resize(size, Image.Resampling.NEAREST).convert("RGB")


def frame_number(image):
    row = np.asarray(image.convert("L"))[image.height // 2]
    return sum(int(row[int((bit + 0.5) * image.width / 10)] > 127) << bit for bit in range(10))


def write_clip(path, count, fps=10, codec="libx264", stamps=None, size=(160, 96), **options):
    """Numbered frames; `stamps` are in units of 1 / fps."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, fps, options, width=size[0], height=size[1], pix_fmt="yuv420p")
        for number in range(count):
            frame = av.VideoFrame.from_image(numbered_frame(number, size))
            frame.pts = stamps[number] if stamps else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


COLOURS = [(220, 30, 30), (30, 180, 30), (30, 30, 220), (230, 220, 30)]


def quartered(colours=COLOURS, size=(96, 64), mode="RGB"):
    image = Image.new(mode, (2, 2))
    image.putdata(colours)
    return image.resize(size, Image.Resampling.NEAREST)


def quadrants(image):
    return [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]


def assert_quadrants(image, colours=COLOURS, within=12):
    assert np.abs(np.subtract(quadrants(image), colours)).max() <= within, quadrants(image)


def in_bt2020(image, hdr):
    """Values from 0 to 1. HDR is PQ, with white at the 203 nits of ITU-R BT.2408."""
    linear = ((np.asarray(image) / 255 + 0.055) / 1.055) ** 2.4
    wide = linear @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    power = (wide * 203 / 10_000) ** 0.1593
    return ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438 if hdr else 1.055 * wide ** (1 / 2.4) - 0.055


def conversation_of(*columns, **shared):
    """A column may be just a model's id."""
    return Conversation([each if isinstance(each, Column) else Column(each) for each in columns], Options(**shared))


def talk(conversation, engine, *questions):
    """With no questions, it answers what is open."""
    for question in questions or [None]:
        if question:
            conversation.ask(question)
        list(conversation.run(engine))
    return conversation


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found
