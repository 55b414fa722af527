"""Copies a source without its weights. Each weights file gets its header and its size, and is otherwise a hole.

A hole takes no disk, and the code that checks a downloaded model can check such a folder as it is.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path, PurePath

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.download import Destination, FetchJob, RemoteFiles, download
from hotseat_engine.loading.sources.partial import FileDownload
from hotseat_engine.loading.sources.transfer import Advance, Transfer

Read = Callable[[str, range | None, Advance], tuple[bytes, int]]
"""Takes a file's name and a range of its bytes, or None for all. Gives those bytes, and the file's whole size."""

# This limit is the safetensors format's own.
_MAX_HEADER_BYTES = 100_000_000
# This many bytes are enough to recognise a Git LFS pointer.
_LEAD_BYTES = 32


def write_outline(
    source: str, files: Collection[str], read: Read, folder: Path, job: FetchJob, transfer: Transfer
) -> None:
    """A pickle has no header, and is left empty."""

    def copy(name: str, advance: Advance) -> None:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ModelError("BadWeights", f"{source} names a file outside itself, {name}.")
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            _copy_header(lambda span: read(name, span, advance), path)
        else:
            path.write_bytes(b"" if name.endswith(".bin") else read(name, None, advance)[0])

    remote = RemoteFiles(source, files, lambda name: FileDownload(0, [functools.partial(copy, name)]), transfer)
    download(remote, Destination(folder), job)


def _copy_header(read: Callable[[range], tuple[bytes, int]], path: Path) -> None:
    head, size = read(range(_LEAD_BYTES))
    length = int.from_bytes(head[:8], "little")
    if _LEAD_BYTES < 8 + length <= min(size, _MAX_HEADER_BYTES):
        head, _ = read(range(8 + length))
    with path.open("wb") as file:
        file.write(head)
        for span in _group_tables(head):
            file.seek(span.start)
            file.write(read(span)[0])
        file.truncate(size)


def _group_tables(head: bytes) -> list[range]:
    """Where the first block has its g_idx. Only their values tell whether GPTQ has reordered the inputs."""
    # A header that is broken is for the checkpoint's reader to refuse.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        tables = {name: entry for name, entry in json.loads(head[8:]).items() if name.endswith(".g_idx")}
        block = next(iter(tables), "").rsplit(".", 2)[0]
        spans = [entry["data_offsets"] for name, entry in tables.items() if name.startswith(f"{block}.")]
        return [
            range(len(head) + start, len(head) + stop) for start, stop in spans if 0 <= start < stop < start + 2**20
        ]
    return []
