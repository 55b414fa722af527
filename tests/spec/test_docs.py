"""The manual's links, and the files that the architecture page walks through."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_architecture_page_names_files_that_exist():
    paths = set(re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.py)?)`", (ROOT / "docs/architecture.md").read_text()))
    paths.remove("operator/__init__.py")
    roots = [ROOT, *ROOT.glob("*/hotseat_*")]
    assert len(paths) > 40
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
