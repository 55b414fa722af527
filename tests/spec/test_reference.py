import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_reference_page_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "tools/reference.py"], text=True)
    assert page == (ROOT / "docs/reference.md").read_text(), "run: make generate"
