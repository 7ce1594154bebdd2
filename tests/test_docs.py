"""The README's examples run, and the manual keeps up with the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import checkpoint_engine
from checkpoint_engine import ParameterServer
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_readmes_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    outputs = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) for code in examples]
    assert "delivered" in outputs[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name():
    methods = {name: value for name, value in vars(ParameterServer).items() if name[0] != "_" or name == "__init__"}
    arguments = {argument for method in methods.values() for argument in inspect.signature(method).parameters}
    settings = [f"PS_{name.upper()}" for name in Settings.model_fields]
    names = {*checkpoint_engine.__all__, *methods, *arguments, *COMMANDS, *settings} - {"self", "__init__"}
    assert names - set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text())) == set()
