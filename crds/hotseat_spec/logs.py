"""Keeps what is logged from starting a line of its own or commanding the terminal."""

import logging
import re
from typing import Any

# Control characters, the separators of lines and paragraphs, and the characters that reorder the text around them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: object) -> str:
    """The text on one line. Backslashes are left as they are, so escaping it again changes nothing."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


class _EscapedRecord(logging.LogRecord):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.exc_info:
            # An exception's message may have newlines too, so each line of a traceback is marked as part of one.
            lines = logging.Formatter().formatException(self.exc_info).split("\n")
            self.exc_text = "\n".join(f"  | {escaped(line)}" for line in lines)

    def getMessage(self) -> str:
        return escaped(super().getMessage().rstrip("\n"))


def escape_logs() -> None:
    """Applies to warnings and to every logger of the process, also those of libraries that have their own handlers."""
    logging.setLogRecordFactory(_EscapedRecord)
    logging.captureWarnings(True)
