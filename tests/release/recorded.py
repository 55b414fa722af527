"""The records of the releases, a folder for each, named after its commit."""

from pathlib import Path

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(path for path in FOLDER.glob("*") if path.is_dir())
