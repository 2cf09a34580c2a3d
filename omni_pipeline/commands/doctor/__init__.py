"""`doctor`: what would stop or slow a run with these settings, and how to mend it."""

from __future__ import annotations

import argparse
import json

from omni_pipeline.commands.doctor.examine import examine
from omni_pipeline.commands.doctor.hardware import Hardware
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.runtime.placement import SYSFS
from omni_pipeline.text import one_line

_VERSION = 1  # of the JSON


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the devices and the findings as JSON")
    add_settings(parser, seats=True)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    hardware = Hardware(SYSFS)
    findings = examine(settings, hardware, SYSFS)
    if args.json:
        records = [finding._asdict() for finding in findings]
        print(json.dumps({"version": _VERSION, "devices": list(hardware.devices()), "findings": records}, indent=1))
        return int(any(record["level"] == "error" for record in records))
    for line in hardware.table():
        print(one_line(line))
    levels = []
    for finding in findings:
        levels.append(finding.level)
        mend = f"\n{'':24}mend: {one_line(finding.mend)}" if finding.mend else ""
        print(f"{finding.level:9}{finding.check:15}{one_line(finding.detail)}{mend}", flush=True)
    print(f"{levels.count('error')} error(s), {levels.count('warning')} warning(s)")
    return int("error" in levels)
