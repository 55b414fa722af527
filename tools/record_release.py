"""Records what a release offers and stores, in tests/release/releases/COMMIT. docs/releasing.md says when to."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tests.release.recorded import FOLDER
from tests.support.models import write_pooling, write_tiny

ROOT = Path(__file__).resolve().parents[1]
SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


def git(checkout: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def check_out(commit: str, folder: Path) -> Path:
    git(ROOT, "clone", "--quiet", "--shared", "--no-checkout", ".", str(folder))
    git(folder, "checkout", "--quiet", "--detach", git(ROOT, "rev-parse", "--verify", f"{commit}^{{commit}}"))
    subprocess.run(["make", "-C", folder, "install"], check=True)
    return folder


def record(checkout: Path, models: Path) -> Path:
    if git(checkout, "status", "--porcelain", "--untracked-files=no"):
        raise SystemExit(f"{checkout} has changes that are not committed, so it is no release.")
    commit = git(checkout, "rev-parse", "HEAD")
    output = FOLDER / commit[:7]
    output.mkdir(parents=True, exist_ok=True)
    # The record has a copy of these weights, so they are as small as they can be.
    write_tiny(models / "tiny", **SHAPE)
    write_tiny(models / "other", seed=1, **SHAPE)
    write_pooling(write_tiny(models / "embedder", **SHAPE), {"pooling_mode_lasttoken": True})
    # From this folder, the release's Python finds today's `tests` package and its own Hotseat.
    command = [checkout / ".venv/bin/python", "-m", "tests.release.record", checkout, models, output]
    subprocess.run(command, cwd=ROOT, check=True)
    (FOLDER / "latest").write_text(f"{commit}\n")
    return output


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.record_release", description=__doc__)
    parser.add_argument("release", help="a commit or tag, or a checkout in which `make install` has been run")
    release = parser.parse_args().release
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        checkout = Path(release).resolve() if Path(release).is_dir() else check_out(release, scratch / "checkout")
        print(record(checkout, scratch / "models"))


if __name__ == "__main__":
    main()
