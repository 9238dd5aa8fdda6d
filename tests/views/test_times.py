import pytest

from tests.support import clip_of, tags
from vlmdemo.media import cut_region, parse_region
from vlmdemo.views.markdown import render_markdown
from vlmdemo.views.times import link_times

LONG_CLIP = clip_of((64, 48), 10, 40_000)


def find_times(text, clip=LONG_CLIP):
    html = link_times(render_markdown(text), clip)
    return [float(attributes["data-seek"]) for _, attributes in tags(html) if "data-seek" in attributes]


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("At 0:12.", [12]),
        ("**1:02:03**, and 00:05", [3723, 5]),
        ("0:12.5 to 0:15.0", [12.5, 15]),
        ("It is there at 12.5 seconds, at 12 s and at 20s.", [12.5, 12, 20]),
        ("From 12 to 15 seconds, and 3-4 s", [12, 15, 3, 4]),
        ("At 1 minute and 5 seconds", [65]),
        ("| When |\n|---|\n| 0:07 |", [7]),
        ("At 2:00:00, which is after its end", []),
        ("`0:12`\n\n```\n0:13\n```\n\n$x = 12 s$ [a](https://example.com/?at=12s)", []),
        ("A man in his 20s waits for 3 seconds at 3:45 pm, with 2 sheep, in 16:9, at 5 m/s.", []),
    ],
)
def test_times_become_buttons(text, times):
    assert find_times(text) == times


def test_a_time_outside_the_span_stays_text():
    span = cut_region(LONG_CLIP, parse_region(None, "10,20"))
    assert find_times("0:05, 0:15 and 0:25", span) == [15]
