"""The manual names only what exists."""

import re
import sys

import pytest

import vidllm
from support.launching import ROOT, run
from vidllm.config import Config
from vidllm.config.loading import _keys

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_leads_to_every_page():
    assert {*re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text())} == {page.name for page in PAGES[2:]}


def test_the_commands_page_follows_the_commands():
    assert (ROOT / "docs/commands.md").read_text() == run([sys.executable, ROOT / "scripts/commands_page.py"]).stdout


def test_the_code_on_the_page_about_families_is_internvls():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL)
    source = (ROOT / "vidllm/families/models/internvl.py").read_text()
    assert blocks
    assert [block for block in blocks if "".join(block.split()) not in "".join(source.split())] == []


def test_the_messages_on_the_troubleshooting_page_are_vidllms():
    source = "".join(file.read_text() for file in (ROOT / "vidllm").rglob("*.py"))
    messages = re.findall(
        r"^\| [^|`]*`(?:Rank N )?([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    assert messages
    assert [message for message in messages if message not in source] == []


def test_the_settings_page_follows_the_schema():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == run([sys.executable, ROOT / "scripts/settings_page.py"]).stdout
    names = {key.rpartition(".")[2] for key in _keys(Config)} - {"type"}
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_row_of_a_table_is_split(page):
    assert [line for line in page.read_text().splitlines() if line.startswith("| ") and not line.endswith("|")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_settings_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    named = re.findall(r"`((?:model|video|data|train|zero|checkpoint|eval|log)\.[a-z_.]+)[`=:]", text)
    files = r".*\.(json|log|py|yaml|mp4)"
    assert [key for key in named if key not in set(_keys(Config)) and not re.fullmatch(files, key)] == []


def test_every_public_name_exists_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in vidllm.__all__ if not getattr(vidllm, name) or not re.search(rf"[`.]{name}\b", manual)
    ] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30 and [n for n in named if not ((ROOT / "vidllm" / n).exists() or (ROOT / n).exists())] == []
