"""The form in which a batch's judge is chosen."""

import re
from types import SimpleNamespace

from vlmdemo.chat.history.item import VerdictChoices
from vlmdemo.ui.batch.offers import render_judge_form


def test_the_judges_menu_lists_served_models_first():
    models = [
        SimpleNamespace(model=name, remote=name.startswith("served"), fits=True, downloaded=True)
        for name in ("local-b", "served-b", "local-a", "served-a")
    ]
    item = SimpleNamespace(state=SimpleNamespace(verdict_choices=VerdictChoices()))
    form = render_judge_form(item, VerdictChoices(), models, cost="", problem="", is_contestant=False)
    assert re.findall(r'<option value="(.+?)"', form.replace('value=""', "")) == [
        "served-b",
        "served-a",
        "local-b",
        "local-a",
    ]
