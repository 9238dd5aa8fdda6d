"""What a browser or a link preview gets when it first asks for the page."""

import io
import json
import re

import httpx
from PIL import Image

from tests.support import ROOT


def read_preview(html):
    return re.findall(r'<meta\s+(?:property|name)="((?:og|twitter):\w+)"\s+content="([^"]*)"', html)


def test_the_page_is_small_and_compressed(server):
    response = httpx.get(server)
    assert len(response.content) < 250_000
    assert response.headers["content-encoding"] == "gzip"
    assert "data:image/jpeg" not in response.text


def test_scripts_and_pictures_may_be_cached(server):
    addresses = set(re.findall(r"bundled/[\w.-]+", httpx.get(server).text))
    responses = [httpx.get(f"{server}/{address}") for address in addresses]
    assert {response.headers["content-type"].partition(";")[0] for response in responses} == {
        "text/javascript",
        "image/jpeg",
    }
    assert all("immutable" in response.headers["cache-control"] for response in responses)
    assert httpx.get(f"{server}/bundled/0-page.js").status_code == 404


def test_the_cached_script_has_the_events_that_the_server_runs_with(server):
    (address,) = re.findall(r"bundled/\w+-page\.js", httpx.get(server).text)
    script = httpx.get(f"{server}/{address}").text
    assigned, _ = json.JSONDecoder().raw_decode(script, script.index("{"))
    assert assigned["dependencies"] == httpx.get(f"{server}/config").json()["dependencies"]


def test_a_link_previews_with_our_name_and_picture(server):
    tags = read_preview(httpx.get(server).text)
    preview = dict(tags)
    assert len(preview) == len(tags)  # Sites differ in which of two tags they take.
    assert preview["og:title"] == "vlmdemo"
    assert "gradio" not in str(tags).lower()
    assert Image.open(io.BytesIO(httpx.get(preview["og:image"]).content)).size == (1200, 630)


def test_the_manual_lists_every_page_once_and_begins_with_the_walk_through(server):
    _, _, navigation = httpx.get(f"{server}/manual/glossary.md").text.partition("<nav")
    names = re.findall(r'href="([^"]+\.md)"', navigation)
    assert names[0] == "index.md"
    assert sorted(names) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_sample_report_is_served_and_says_that_it_is_recorded(server):
    response = httpx.get(f"{server}/manual/sample-report.html")
    assert response.headers["content-type"].startswith("text/html")
    assert 'name="vlmdemo-report"' in response.text
    assert "recorded" in response.text.partition("<script")[0].lower()


def test_each_listener_for_a_drawn_control_reports_its_replies(server):
    listeners = httpx.get(f"{server}/config").json()["dependencies"]
    reported = {each["trigger_after"] for each in listeners if "Unanswered.settle" in (each["js"] or "")}
    for_controls = [each for each in listeners if any(event == "pick" for _, event in each["targets"])]
    assert for_controls
    assert {each["id"] for each in for_controls} <= reported
    assert {each["trigger_mode"] for each in listeners if each["id"] in reported} == {"multiple"}
