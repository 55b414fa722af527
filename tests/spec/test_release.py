import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = ("tools/release_version.py", "pyproject.toml", "charts/hotseat/Chart.yaml")
VERSION = tomllib.loads((ROOT / FILES[1]).read_text())["project"]["version"]


def release(root, tag):
    return subprocess.run([sys.executable, root / FILES[0], tag], capture_output=True, text=True, check=False)


def test_the_versions_agree_and_another_tag_is_refused():
    assert release(ROOT, f"v{VERSION}").stdout == f"{VERSION}\n"
    assert release(ROOT, f"v{VERSION}1").returncode == 1


@pytest.mark.parametrize(
    ("file", "lead"), [(FILES[1], 'version = "'), (FILES[2], "version: "), (FILES[2], "appVersion: ")]
)
def test_one_version_that_lags_refuses_the_tag(tmp_path, file, lead):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / file).write_text((ROOT / file).read_text().replace(f"\n{lead}{VERSION}", f"\n{lead}0.0.1"))
    done = release(tmp_path, f"v{VERSION}")
    assert (done.returncode, done.stdout, done.stderr.count("is 0.0.1")) == (1, "", 1)
