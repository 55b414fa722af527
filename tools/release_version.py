"""Prints the version that a tag releases, or refuses the tag: `python tools/release_version.py v1.2.3`."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def versions() -> dict[str, str]:
    """Of the standard library alone, so that it runs before anything is installed."""
    found = {"pyproject.toml's version": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]}
    chart = (ROOT / "charts/hotseat/Chart.yaml").read_text()
    for field in ("version", "appVersion"):
        match = re.search(rf"(?m)^{field}: *[\"']?([^\s\"']+)", chart)
        found[f"the chart's {field}"] = match[1] if match else "not set"
    return found


def main(tag: str) -> None:
    if wrong := [f"{name} is {version}" for name, version in versions().items() if tag != f"v{version}"]:
        sys.exit(f"The tag is {tag}, but {' and '.join(wrong)}. Make them agree, and tag again.")
    print(tag.removeprefix("v"))


if __name__ == "__main__":
    main(*sys.argv[1:])
