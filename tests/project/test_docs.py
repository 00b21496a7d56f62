"""The docs say what the program does."""

import re
import shlex

import pytest
from support.harness import ROOT

from safelaunch.config.cli import Arguments
from safelaunch.config.options import OPTIONS
from safelaunch.config.settings import merge

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def blocks(language):
    return [
        block
        for page in PAGES
        for block in re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())
    ]


def commands(language):
    lines = [
        shlex.split(line, comments=True)
        for block in blocks(language)
        for line in block.splitlines()
    ]
    return [words[words.index("safelaunch") + 1 :] for words in lines if "safelaunch" in words]


def test_the_options_page_is_in_step_with_help(launch):
    page = (ROOT / "docs/options.md").read_text().replace("\\|", "|")
    rows = re.findall(r"(?m)^\| `(--.*?)` \| (.*?) \|( \S*)? \|$", page)
    listed = " ".join(launch("--help").ends_with(0).out.split()).partition("options: ")[2]
    assert listed.startswith(" ".join(f"{flag} {meaning}" for flag, meaning, _ in rows) + " --help")
    assert [default.strip() for *_, default in rows] == [
        option.default for option in OPTIONS.values()
    ]


@pytest.mark.torch
@pytest.mark.parametrize("words", commands("sh"), ids=" ".join)
def test_commands_for_one_machine_run(launch, script, words):
    script("")
    assert launch(*words).wait() == 0


@pytest.mark.parametrize("words", [w for w in commands("bash") if w != ["status"]], ids=" ".join)
def test_commands_for_clusters_parse(words):
    line = Arguments()
    line.parse(words)
    merge(line.flags)
    assert line.target[-1] == "train.py"


def test_the_settings_example_is_read(launch, script):
    script(*blocks("toml"), "safelaunch.toml")
    assert "NCCL_P2P_DISABLE=1" in launch("--dry-run", script("")).ends_with(0).out


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page, target)
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_changelog_begins_with_this_version(launch):
    newest = re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert launch("--version").ends_with(0).out.split()[-1] == newest
