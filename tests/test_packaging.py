import tomllib

from tests.support import ROOT


def test_requirements_are_the_projects_less_what_a_space_pins():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [each for each in declared if not each.startswith(("gradio", "huggingface_hub"))]
