"""Records the importable Hotseat. tools/record_release.py runs this with a release's own Python."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import page, storage, surface


def write_surface(path, sections):
    """Writes JSON with one name on each line, so that two records can be compared with diff."""

    def section(names):
        return ",\n".join(f"{json.dumps(name)}: {json.dumps(sorted(names[name]))}" for name in sorted(names))

    parts = (f"{json.dumps(title)}: {{\n{section(names)}\n}}" for title, names in sections.items())
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main(checkout, models, output):
    assert surface.checkout() == checkout, f"this Python imports Hotseat from {surface.checkout()}"
    with tempfile.TemporaryDirectory() as scratch:
        write_surface(output / "surface.json", surface.describe(models / "tiny", Path(scratch)))
    shutil.rmtree(output / "stored", ignore_errors=True)
    (output / "stored").mkdir()
    for store in storage.store_all, page.store:
        with tempfile.TemporaryDirectory() as scratch:
            store(models, Path(scratch), output / "stored")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
