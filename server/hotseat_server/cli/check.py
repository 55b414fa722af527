"""`hotseat check`, from its arguments to its report and exit code."""

import argparse
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NoReturn

from hotseat_server.check.findings import Finding, Outcome, unchecked, worst
from hotseat_server.check.manifests import check_files
from hotseat_server.check.options import CheckOptions
from hotseat_spec import KIND


def run(arguments: argparse.Namespace) -> NoReturn:
    # The report quotes manifests, and a CI runner's locale may be ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = CheckOptions(
        offline=arguments.offline,
        gpus=arguments.gpus,
        memory_limit=arguments.memory_limit,
        copies=arguments.copies,
        trust_remote_code=arguments.trust_remote_code,
    )
    outcomes: Counter[Outcome] = Counter()
    with tempfile.TemporaryDirectory(prefix="hotseat-check-") as scratch:
        for title, findings in check_files(arguments.files, options, Path(scratch)):
            outcomes[_show(title, findings)] += 1
    if not outcomes:
        outcomes[_show(", ".join(map(str, arguments.files)), [unchecked(f"There is no {KIND} in this.")])] += 1
    print(", ".join(f"{outcomes[each]} {each.name.lower()}" for each in reversed(Outcome) if outcomes[each]))
    sys.exit(worst(outcomes).value)


def _show(title: str, findings: list[Finding]) -> Outcome:
    lines = [title, *(f"  {finding.label:<12}{finding.text}" for finding in findings)]
    print("\n".join(lines), end="\n\n", flush=True)
    return worst(finding.outcome for finding in findings)
