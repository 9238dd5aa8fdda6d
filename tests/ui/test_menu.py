import shutil

import pytest

from vlmdemo.catalog import RELEASES
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.session import Session


def test_on_loopback_a_visitor_may_name_any_model_and_only_they_see_it(engine, tiny_model):
    menu = Menu(Settings(), engine.pool)
    mine, theirs = Session(menu.default), Session(menu.default)
    menu.choose(mine, tiny_model("isaac"))
    assert mine.model == tiny_model("isaac")
    assert [menu.view(each, False)["table"].count("data-model") for each in (mine, theirs)] == [
        len(RELEASES) + 1,
        len(RELEASES),
    ]


def test_elsewhere_visitors_get_the_owners_list(engine, tiny_model):
    menu = Menu(Settings(host="0.0.0.0", models=(tiny_model("isaac"),)), engine.pool)
    session = Session(menu.default)
    for model in (tiny_model("molmo2"), RELEASES[0].id):
        with pytest.raises(UserError, match="only the models in the list"):
            menu.choose(session, model)
    view = menu.view(session, False)
    assert (session.model, view["open"], view["table"].count("data-model")) == (tiny_model("isaac"), False, 1)


def test_a_folder_without_weights_is_not_called_downloaded(engine, tiny_model, tmp_path):
    shutil.copytree(tiny_model("isaac"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    menu = Menu(Settings(models=(str(tmp_path / "bare"),)), engine.pool)
    assert menu.view(Session(menu.default), False)["summary"].startswith("its weights are not here")
