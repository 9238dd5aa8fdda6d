"""Who reaches the server, and which models they get. Every model here is on a stand-in server."""

from types import SimpleNamespace

import httpx
import pytest
from gradio_client.exceptions import AppError

from tests.fake_server import FakeServer
from tests.serving import eventually, serving
from tests.support import SMOLVLM, write_settings
from tests.ui.server import tunnel
from vlmdemo.cli import main

FOREIGN = {"Host": "rebound.invalid:7860"}
PROXIED = {"X-Forwarded-For": "192.0.2.1"}
CALL = "/gradio_api/call/models"


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A settings file with a model that uses a key, and one that does not."""
    server = FakeServer()
    models = server.entry("served", name="paid", key_env="PAID_KEY"), server.entry("served", name="free")
    yield write_settings(tmp_path_factory.mktemp("listed") / "settings.toml", *models)
    server.close()


def start(folder, listed, *flags, **more):
    return serving(folder / "log", "--settings", listed, *flags, HF_HUB_OFFLINE="1", PAID_KEY="secret", **more)


@pytest.fixture(scope="module")
def url(listed, tmp_path_factory):
    with start(tmp_path_factory.mktemp("loopback"), listed) as address:
        yield address


def models_at(url, headers=None):
    return {card["id"] for card in httpx.get(f"{url}/v1/models", headers=headers).json()["data"]}


def complete(url, model, headers=None):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
    return httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60)


@pytest.mark.parametrize("path", ["/", "/config", "/v1/models", "/manual/page.md", "/gradio_api/info", "/theme.css"])
def test_a_foreign_host_is_refused_on_every_route_and_told_the_way_out(url, path):
    response = httpx.get(url + path, headers=FOREIGN)
    assert response.status_code == 403
    assert "VLMDEMO_LOGIN" in response.text


@pytest.mark.parametrize(
    "headers",
    [
        FOREIGN | PROXIED,
        FOREIGN | {"X-Forwarded-Host": "localhost"},
        {"Host": "localhost.rebound.invalid"},
        {"Host": "127.0.0.1.rebound.invalid"},
        {"Host": "rebound.invalid@localhost"},
        {"Host": "0.0.0.0:7860"},
    ],
)
def test_neither_a_proxys_header_nor_a_name_that_looks_local_lifts_the_host_check(url, headers):
    assert httpx.post(url + CALL, json={"data": []}, headers=headers).status_code in (400, 403)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:9000", "127.8.9.1", "[::1]:9000"])
def test_loopback_passes_on_any_port(url, host):
    assert httpx.get(f"{url}/config", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://foreign.invalid"},
        {"Origin": "https://foreign.invalid"} | PROXIED,
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://localhost:1", "Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_sites_page_can_neither_call_nor_upload_nor_read(url, headers):
    upload = httpx.post(f"{url}/gradio_api/upload", files={"files": ("a.txt", b"a")}, headers=headers)
    assert upload.status_code == 403
    assert httpx.post(url + CALL, json={"data": []}, headers=headers).status_code == 403
    assert httpx.get(f"{url}/config", headers=headers).status_code == 403
    assert complete(url, "free", headers).status_code == 403


def test_another_sites_page_may_link_to_the_page_but_not_frame_it(url):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
    assert httpx.get(url, headers=link).status_code == 200
    assert httpx.get(url, headers=link | {"Sec-Fetch-Dest": "iframe"}).status_code == 403
    assert httpx.get(f"{url}/gradio_api/startup-events", headers=link).status_code == 403


def test_the_pages_own_requests_and_a_desktop_apps_pass(url):
    for headers in ({"Origin": url}, {"Origin": url, "Sec-Fetch-Site": "same-origin"}):
        assert httpx.post(url + CALL, json={"data": []}, headers=headers).status_code == 200
    assert complete(url, "free", {"Origin": "app://desktop", "Sec-Fetch-Site": "cross-site"}).status_code == 200


def test_this_machines_user_gets_every_model(url, connect):
    assert models_at(url) >= {"paid", "free", SMOLVLM}
    assert complete(url, "paid").status_code == 200
    assert connect(url).predict("Hi", api_name="/chat")["model"] == "paid"


@pytest.mark.parametrize(
    "header",
    ["X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Forwarded", "Via", "CF-Connecting-IP", "True-Client-IP"],
)
def test_behind_a_proxy_v1_offers_only_listed_models_without_a_key(url, header):
    headers = {header: "http"}
    assert models_at(url, headers) == {"free"}
    assert complete(url, "free", headers).status_code == 200
    assert complete(url, "paid", headers).status_code == 404


def test_behind_a_proxy_the_endpoints_offer_only_listed_models_without_a_key(url, connect, tmp_path):
    client = connect(url, headers=PROXIED)
    assert [(each["model"], each["default"]) for each in client.predict(api_name="/models")] == [("free", True)]
    assert client.predict("Hi", api_name="/chat")["model"] == "free"
    for model in ("paid", str(tmp_path)):
        with pytest.raises(AppError, match="only the models in the list"):
            client.predict("Hi", model=model, api_name="/chat")
        with pytest.raises(AppError, match="only the models in the list"):
            client.predict("Hi", [model], api_name="/compare")


def test_the_pages_first_state_which_all_can_read_lists_no_models_that_are_only_the_owners(url):
    config = httpx.get(f"{url}/config", headers=PROXIED).text
    assert r"data-model=\"free\"" in config
    assert rf"data-model=\"{SMOLVLM}\"" not in config


@pytest.mark.slow
def test_a_login_works_behind_a_proxy_and_gets_only_the_listed_models(listed, tmp_path):
    proxy = {"Host": "vlm.invalid", "X-Forwarded-Proto": "https", "Origin": "https://vlm.invalid"}
    key = {"Authorization": "Bearer team:password"}
    with start(tmp_path, listed, VLMDEMO_LOGIN="team:password") as url:
        login = httpx.post(f"{url}/login", data={"username": "team", "password": "password"}, headers=proxy)
        assert login.status_code == 200
        assert models_at(url, key) == {"paid", "free"}
        assert models_at(url, key | FOREIGN) == {"paid", "free"}


@pytest.mark.slow
def test_a_public_link_asks_for_the_password_that_was_printed_before_it(listed, tmp_path):
    log = tmp_path / "log"
    with start(tmp_path, listed, "--share", program=(tunnel.__file__,)) as url:
        eventually(lambda: tunnel.LINK in log.read_text())
        assert httpx.get(f"{url}/config", headers=FOREIGN).status_code == 401
        assert httpx.get(f"{url}/v1/models", headers=FOREIGN).status_code == 401
        password = log.read_text().partition(tunnel.LINK)[0].partition("password: ")[2].split()[0]
        assert models_at(url, FOREIGN | {"Authorization": f"Bearer guest:{password}"}) == {"paid", "free"}


@pytest.mark.slow
def test_a_public_server_on_loopback_takes_any_host_and_offers_all_listed_models(listed, tmp_path):
    with start(tmp_path, listed, "--public") as url:
        assert models_at(url, FOREIGN | PROXIED) == {"paid", "free"}
        assert models_at(url) == {"paid", "free"}


@pytest.fixture
def launched(monkeypatch, capsys):
    """Runs the command as far as the moment when it would listen. Gives the settings, and what was said until then."""

    class Listening(Exception):
        pass

    def launch(settings):
        raise Listening(settings)

    def launched(*flags):
        with pytest.raises(Listening) as caught:
            main(["serve", *map(str, flags)])
        return SimpleNamespace(settings=caught.value.args[0], said="".join(capsys.readouterr()))

    monkeypatch.setattr("vlmdemo.ui.app.launch", launch)
    monkeypatch.setattr("vlmdemo.cli.serve._check_port", lambda settings: None)
    return launched


@pytest.mark.parametrize("flags", [("--host", "0.0.0.0"), ("--root-path", "/vlm")])
def test_off_loopback_a_model_with_a_key_is_withheld_and_that_is_said_first(launched, listed, flags):
    started = launched("--settings", listed, *flags)
    assert started.settings.listed == ("free",)
    assert "paid" in started.said
    assert "--public" in started.said


def test_naming_only_a_model_with_a_key_does_not_offer_the_files_other_models(launched, listed):
    started = launched("--settings", listed, "--host", "0.0.0.0", "--model", "paid")
    assert started.settings.listed == ()
    assert "default model" in started.said


@pytest.mark.parametrize(("name", "value"), [("VLMDEMO_PUBLIC", "on"), ("VLMDEMO_LOGIN", "team:password")])
def test_nothing_is_withheld_from_a_public_server_or_a_login(launched, listed, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert launched("--settings", listed, "--host", "0.0.0.0").settings.listed == ("paid", "free")


def test_each_public_link_has_a_new_password_and_stores_no_history_for_the_next(launched):
    first, second = launched("--share"), launched("--share")
    assert first.settings.login != second.settings.login
    assert not first.settings.history


def test_a_public_link_keeps_the_owners_login_and_does_not_print_it(launched, monkeypatch):
    monkeypatch.setenv("VLMDEMO_LOGIN", "team:hunter2")
    started = launched("--share")
    assert started.settings.login == (("team", "hunter2"),)
    assert "hunter2" not in started.said


def test_a_link_with_no_password_is_warned_of_before_it_exists(launched):
    started = launched("--share", "--public")
    assert started.settings.login == ()
    assert "with no login" in started.said


def test_a_login_is_not_told_the_folder_of_the_settings_file(launched, listed, monkeypatch):
    monkeypatch.setenv("VLMDEMO_LOGIN", "team:password")
    assert {entry.file for entry in launched("--settings", listed).settings.entries} == {listed.name}
