"""A wheel, installed away from the checkout, serves a model and the page."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urljoin

import pytest
from packaging.requirements import Requirement

from tests.clients.tools import ROOT
from tests.support.models import SMOL, real
from tests.support.server import Server

pytestmark = [pytest.mark.xdist_group("wheel"), pytest.mark.timeout(900)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# In the page's HTML, its scripts and its styles.
OWN_LINK = re.compile(r"""(?:src=|<link[^>]*href=|from |import |url\()["'](\.?/[^"']+)["']""")


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(requirements, extras=("",)):
    """The installed distributions that these bring in."""
    found, due = {}, [(Requirement(line), extras) for line in requirements]
    while due:
        each, extras = due.pop()
        is_wanted = each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if is_wanted and (key := (each.name, *sorted(each.extras))) not in found:
            found[key] = distribution(each.name)
            due += [(Requirement(line), ("", *each.extras)) for line in found[key].requires or ()]
    return found.values()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A new environment with the wheel and links to the dependencies that it declares, and to no others."""
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for each in needed(PROJECT["project"]["dependencies"]):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    run(*pip, "check", cwd=folder)
    return folder


def test_the_wheel_has_every_file_of_the_packages(wheel):
    packages = [ROOT / package for package in PROJECT["tool"]["scikit-build"]["wheel"]["packages"]]
    files = ((package, path) for package in packages for path in package.rglob("*") if path.is_file())
    sources = {str(path.relative_to(package.parent)) for package, path in files if path.suffix not in (".pyc", ".so")}
    with zipfile.ZipFile(wheel) as archive:
        (added,) = {name for name in archive.namelist() if ".dist-info/" not in name} ^ sources
    assert added.startswith("hotseat_kernels/cpu/_native.")


def test_nothing_comes_from_the_checkout(installed):
    names = [Path(package).name for package in PROJECT["tool"]["scikit-build"]["wheel"]["packages"]]
    script = f"import importlib.util as u; [print(u.find_spec(name).origin) for name in {names}]"
    origins = run(installed / "bin/python", "-c", f"{script}; assert not u.find_spec('pytest')", cwd=installed).split()
    assert [Path(origin).resolve().is_relative_to(installed) for origin in origins] == [True] * len(names)
    assert run(installed / "bin/hotseat", "--version", cwd=installed).split() == [
        "hotseat",
        PROJECT["project"]["version"],
    ]


def test_the_operator_names_the_extra_that_it_needs(installed):
    done = subprocess.run([installed / "bin/hotseat-operator"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), "hotseat[operator]" in done.stderr) == (1, 1, True)


def test_it_serves_a_model_and_the_page(installed, monkeypatch):
    real(SMOL)
    monkeypatch.chdir(installed)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", str(installed / "bin/python"))
    with Server(installed, SMOL, "--device", "cpu", "--cpu-threads", 1) as server:
        assert server.settled()["backend"] == "cpu"
        (engine,) = server.workers()
        (kernels,) = {Path(each.path) for each in engine.memory_maps() if "hotseat_kernels" in each.path}
        assert kernels.is_relative_to(installed)
        assert "Paris" in server.complete(prompt="The capital of France is").json()["choices"][0]["text"]

        due, kinds = [f"{server.url}/"], {}
        for url in due:
            answer = server.http.get(url)
            assert (answer.status_code, bool(answer.content)) == (200, True), url
            kinds[url] = answer.headers["content-type"].partition(";")[0]
            due += {urljoin(url, link) for link in OWN_LINK.findall(answer.text)} - set(due)
        assert set(kinds.values()) >= {"text/html", "text/css", "text/javascript"}
