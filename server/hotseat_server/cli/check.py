"""`hotseat check`, from its arguments to its report and exit code."""

import argparse
import io
import itertools
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from hotseat_server.check.findings import Finding, Outcome, unchecked, worst
from hotseat_server.check.manifests import check_manifests
from hotseat_spec import KIND
from hotseat_spec.logs import escape_logs, escaped


def run(arguments: argparse.Namespace) -> NoReturn:
    escape_logs()
    # The report quotes manifests, and a CI runner's locale may be ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    outcomes = Counter(_show(title, findings) for title, findings in _check(arguments))
    if not outcomes:
        outcomes[_show(", ".join(map(str, arguments.files)), [unchecked(f"There is no {KIND} in this.")])] += 1
    print(", ".join(f"{outcomes[each]} {each.name.lower()}" for each in reversed(Outcome) if outcomes[each]))
    sys.exit(worst(outcomes).value)


def _check(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Finding]]]:
    models = None
    with tempfile.TemporaryDirectory(prefix="hotseat-check-") as scratch:
        for title, spec, findings in check_manifests(arguments.files):
            if spec and not arguments.offline:
                from hotseat_server.check.models import ModelChecker  # It imports torch, which takes seconds.

                models = models or ModelChecker(
                    Path(scratch),
                    gpus=arguments.gpus,
                    memory_limit=arguments.memory_limit,
                    copies=arguments.copies,
                    trust_remote_code=arguments.trust_remote_code,
                )
                findings.extend(models.check(spec))
            yield title, findings


def _show(title: str, findings: list[Finding]) -> Outcome:
    lines = [title]
    for entry, group in itertools.groupby(findings, key=lambda finding: finding.entry):
        indent = "    " if entry else "  "
        lines += [f"  {entry}:"] if entry else []
        lines += [f"{indent}{finding.label:<12}{finding.text}" for finding in group]
    print("\n".join(map(escaped, lines)), end="\n\n", flush=True)
    return worst(finding.outcome for finding in findings)
