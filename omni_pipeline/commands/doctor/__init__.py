"""`doctor`: what would stop or slow a run with these settings, and how to mend it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from omni_pipeline.commands.doctor.examine import examine
from omni_pipeline.commands.doctor.finding import Finding
from omni_pipeline.commands.doctor.hardware import Hardware
from omni_pipeline.commands.doctor.report import check_destination, write_report
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.runtime.placement import SYSFS
from omni_pipeline.text import one_line

_VERSION = 1  # of the JSON


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the devices and the findings as JSON")
    report = "also write what a bug report needs, with no secret in it"
    parser.add_argument("--report", type=Path, metavar="FILE", help=report)
    add_settings(parser, seats=True)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    if args.report:
        check_destination(args.report)
    hardware = Hardware(SYSFS)
    show = _show_as_json if args.json else _show_as_lines
    findings = show(hardware, examine(settings, hardware, SYSFS))
    if args.report:
        write_report(args.report, settings, hardware, findings)
        written = f"the report is in {args.report}; nothing was sent, so read it and then attach it"
        print(one_line(written), file=sys.stderr if args.json else sys.stdout)
    return int(any(finding.level == "error" for finding in findings))


def _show_as_json(hardware: Hardware, checks: Iterable[Finding]) -> list[Finding]:
    findings = list(checks)
    records = [finding._asdict() for finding in findings]
    print(json.dumps({"version": _VERSION, "devices": list(hardware.devices()), "findings": records}, indent=1))
    return findings


def _show_as_lines(hardware: Hardware, checks: Iterable[Finding]) -> list[Finding]:
    """Each as soon as it is known, since starting a card is slow."""
    for line in hardware.table():
        print(one_line(line))
    findings = []
    for finding in checks:
        findings.append(finding)
        mend = f"\n{'':24}mend: {one_line(finding.mend)}" if finding.mend else ""
        print(f"{finding.level:9}{finding.check:15}{one_line(finding.detail)}{mend}", flush=True)
    levels = [finding.level for finding in findings]
    print(f"{levels.count('error')} error(s), {levels.count('warning')} warning(s)")
    return findings
