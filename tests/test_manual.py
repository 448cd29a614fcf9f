"""The manual's links lead somewhere, and its commands parse. scripts/check_manual.py runs them."""

import re
import shlex
from pathlib import Path

import pytest

from nnunet_fbp.cli import main, predict

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_commands_parse(monkeypatch):
    commands = {"nnunet-fbp": main, "nnUNetv2_predict_fbp": predict}
    lines = [line for page in PAGES for line in page.read_text().splitlines() if line.split(" ")[0] in commands]
    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines if " -" in line):
        monkeypatch.setattr(commands[name], "run", lambda parser, given: parser.parse_args(given))
        assert commands[name].main(arguments).command
