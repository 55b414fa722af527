"""Finds the page that --ui-file serves in place of the built-in one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotseat_spec.manifest import SpecError


def check_ui_flag(server: Mapping[str, Any]) -> None:
    """Raises SpecError at start-up if the flag's file cannot be served. A manifest's file may yet appear."""
    if "uiFile" in server:
        find_ui_file(server["uiFile"])


def find_ui_file(setting: str) -> Path:
    """Raises SpecError.

    Anyone may read / with no key, and a manifest or the admin key can name any path. So only a plain file that is
    itself named as HTML is served, and never a key, a token or /proc/self/environ behind a link.
    """
    try:
        path = Path(setting).expanduser().resolve(strict=True)
        if path.suffix.lower() not in (".html", ".htm"):
            problem = "it links to a file whose name does not end in .html"
        elif not path.is_file():
            problem = "it is not a plain file"
        else:
            path.open("rb").close()
            return path
    except OSError as error:
        problem = str(error.strerror).lower()
    except (RuntimeError, ValueError):
        problem = "it is not a usable path"
    raise SpecError(f"{setting}, which --ui-file or server.uiFile names, cannot be served: {problem}.")
