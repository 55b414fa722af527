"""Recognises what an unfinished clone or copy leaves in place of a file. It imports little, as `locate` needs it."""

from contextlib import suppress
from pathlib import Path

from hotseat_engine.api.errors import ModelError, Reason

_LFS_START = b"version https://git-lfs"


def is_present(file: Path, reason: Reason) -> bool:
    """Raises ModelError for a placeholder. Taking one for an absent file would silently drop the file's settings."""
    if not file.exists():
        if file.is_symlink():
            advice = "Copy the folder with `cp -L`, or with the blobs that a Hugging Face cache links to."
            raise ModelError(reason, f"{file} is a link to {file.readlink()}, which does not exist. {advice}")
        return False
    # Whoever reads the file says why it cannot be read.
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(len(_LFS_START))
        if start == _LFS_START:
            raise ModelError(reason, f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        if not start and file.suffix in (".json", ".model"):
            raise ModelError(reason, f"{file} is empty. Copy or download it again.")
    return True
