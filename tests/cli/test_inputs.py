"""Files as people bring them, and files past the limits, through the real command."""

import json
import resource
import struct
import subprocess
import sys
import zlib

import av
import pytest
from PIL import Image

from tests import tiny
from tests.support import CAT, DATA, assert_quadrants, write_clip
from vlmdemo.cli import main

INPUTS = DATA / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text(encoding="utf-8"))
CAUSES = {
    "empty.png": "is empty",
    "login_page.jpg": "a web page",
    "audio_only.mp4": "no video",
    "cut_short.mp4": "cut short",
}
NOTES = {
    "phone_portrait.JPG": "upright",
    "transparent.png": "white",
    "print_cmyk.jpg": "CMYK",
    "scan_16bit.png": "8 bits",
}
NOTES |= {"thin.png": "padded", "animated.gif": "animation", "two_pages.pdf": "dpi", "phone_rotated.mp4": "upright"}
NOTES |= {"screen_recording.mp4": "Variable frame rate"}


def vlmdemo(*arguments, **options):
    command = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def inspected(tmp_path_factory):
    status, lines = vlmdemo("inspect", *EXPECTED, "--out", tmp_path_factory.mktemp("out"), cwd=INPUTS)
    assert status == 1
    return lines


@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_in_each_family(inspected, name):
    case, lines = EXPECTED[name], [line for line in inspected if line["file"] == name]
    if case["kind"] == "error":
        (line,) = lines
        assert line["error"].startswith(name) and CAUSES[name] in line["error"]
        return
    assert len(lines) == 4 * case.get("pages", 1)
    assert NOTES.get(name, "") in " ".join(lines[0]["notes"])
    for line in lines:
        decoded = Image.open(line["decoded"])
        assert case["kind"] in ("any", line["kind"]) and line["visual_tokens"] > 0
        assert list(decoded.size) == [line["width"], line["height"]] == case.get("size", list(decoded.size))
        assert line.get("duration") == pytest.approx(case.get("duration", line.get("duration")), abs=0.05)
        if "quadrants" in case and line["page"] in (None, 1):
            assert_quadrants(decoded, case["quadrants"])


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.quick("isaac")
def test_every_family_answers_about_all_that_can_be_read(tiny_model, capsys, family):
    files = [str(INPUTS / name) for name in EXPECTED if name not in CAUSES]
    status = main(
        ["ask", "What?", *files, "--model", tiny_model(family), "--budget=64", "--max-new-tokens=2", "--json"]
    )
    (answer,) = map(json.loads, capsys.readouterr().out.splitlines())
    assert status == 0
    assert len(answer["token_ids"]) == 2


def huge_png(path):
    """A header and no pixels, so that any attempt to decode it would fail in other words."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT")


def huge_file(path):
    with path.open("wb") as file:
        file.truncate(11 * 10**9)  # sparse


def many_pages(path):
    page = Image.new("1", (8, 8))
    page.save(path, save_all=True, append_images=[page] * 500)


def long_clip(path):
    write_clip(path, 3, fps=1, stamps=[0, 9000, 18_000])


def long_clip_with_no_header(path):
    with av.open(path, "w", options={"live": "1"}) as container:
        stream = container.add_stream("libvpx", 1, width=16, height=16)
        for second in range(0, 20_000, 1000):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.pts = second
            container.mux(stream.encode(frame))


def long_animation(path):
    frames = [Image.new("L", (8, 8), 255 * (at % 2)) for at in range(30)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=600_000)


PAST_A_LIMIT = {
    "huge.png": (huge_png, "3,600.0 megapixels; the limit is 250"),
    "huge.mp4": (huge_file, "11.0 GB; the limit is 10.0 GB"),
    "many.pdf": (many_pages, "501 pages; the limit is 500"),
    "many.tif": (many_pages, "501 pages; the limit is 500"),
    "long.mp4": (long_clip, "limit of 240 minutes"),
    "long.webm": (long_clip_with_no_header, "longer than the limit of 240 minutes"),
    "long.gif": (long_animation, "limit of 240 minutes"),
}


def capped():
    """Far too little to decode any of these, or to import torch."""
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 10**6,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.parametrize("command", [["inspect"], ["ask", "What?"]])
def test_past_a_limit_a_file_is_refused_under_a_cap_on_memory_and_time(tmp_path, command):
    for name, (write, _) in PAST_A_LIMIT.items():
        write(tmp_path / name)
    status, lines = vlmdemo(*command, *PAST_A_LIMIT, cwd=tmp_path, preexec_fn=capped)
    assert status == 1
    for (name, (_, cause)), line in zip(PAST_A_LIMIT.items(), lines, strict=True):
        assert line["error"].startswith(name) and cause in line["error"] and "VLMDEMO_MAX_" in line["error"]


@pytest.mark.parametrize(
    ("variable", "arguments", "cause"),
    [
        ("MAX_ATTACHMENTS", ["What?", CAT, CAT, CAT], "3 attachments; the limit is 2"),
        ("MAX_PROMPT_CHARS", ["Hi", "--then", "More"], "4 characters; the limit is 2"),
        ("MAX_ANSWER_TOKENS", ["Hi", "--max-new-tokens=3"], "3 tokens; the limit is 2"),
        ("MAX_MEGAPIXELS", ["Hi", INPUTS / "long_screenshot.png"], "10.6 megapixels; the limit is 2"),
    ],
)
def test_the_limits_can_be_set(monkeypatch, variable, arguments, cause):
    monkeypatch.setenv(f"VLMDEMO_{variable}", "2")
    command = [sys.executable, "-m", "vlmdemo", "ask", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped)
    assert done.returncode in (1, 2) and cause in done.stderr and variable in done.stderr
