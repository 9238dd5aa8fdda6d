"""Whose history a browser sees. Its token and its login decide that, and no header that a proxy adds or leaves out."""

from types import SimpleNamespace

import pytest
from gradio.context import LocalContext

from vlmdemo.ui.visitor import MACHINE_OWNER, Visitors

OWNER_SECRET = "s" * 32
BROWSER = "a" * 48
OTHER_BROWSER = "b" * 48
PROXY_HEADERS = (
    "Forwarded",
    "Via",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Forwarded-Proto",
    "X-Real-IP",
    "CF-Connecting-IP",
    "True-Client-IP",
)


@pytest.fixture(params=[None, *PROXY_HEADERS])
def find_owner(request):
    """Return a function that gives a browser's history, for an event that came directly or with one proxy header."""
    headers = {"Host": "localhost"}
    if request.param:
        headers[request.param] = "127.0.0.1"

    def find(visitors, token, username=None):
        context = LocalContext.request.set(SimpleNamespace(session_hash="page", username=username, headers=headers))
        try:
            return visitors.get_current(token).owner
        finally:
            LocalContext.request.reset(context)

    return find


@pytest.mark.parametrize("suffix", ["", ".", ".wrong"])
def test_without_the_owners_secret_each_browser_has_its_own_history(find_owner, suffix):
    visitors = Visitors(OWNER_SECRET)
    owner = find_owner(visitors, BROWSER + suffix)
    assert owner != MACHINE_OWNER
    assert owner == find_owner(visitors, BROWSER)
    assert owner != find_owner(visitors, OTHER_BROWSER + suffix)


def test_the_owners_secret_opens_the_owners_history_to_that_browser_alone(find_owner):
    visitors = Visitors(OWNER_SECRET)
    assert find_owner(visitors, f"{BROWSER}.{OWNER_SECRET}") == MACHINE_OWNER
    assert find_owner(visitors, BROWSER) == MACHINE_OWNER  # a page that it opened before it had the secret
    assert find_owner(visitors, OTHER_BROWSER) != MACHINE_OWNER


def test_a_server_without_a_secret_gives_nobody_the_owners_history(find_owner):
    assert find_owner(Visitors(), f"{BROWSER}.") != MACHINE_OWNER


def test_a_login_has_one_history_in_every_browser_even_with_the_owners_secret(find_owner):
    visitors = Visitors(OWNER_SECRET)
    assert find_owner(visitors, f"{BROWSER}.{OWNER_SECRET}", "ann") == "ann"
    assert find_owner(visitors, OTHER_BROWSER, "ann") == "ann"


def test_under_a_shared_login_each_browser_has_its_own_history(find_owner):
    visitors = Visitors(login_is_shared=True)
    assert find_owner(visitors, BROWSER, "team") != find_owner(visitors, OTHER_BROWSER, "team")
