#!/usr/bin/env python3
"""`omni-pipeline analyze`, from a bare clone: nothing needs installing. docs/analyze.md describes it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036 - a host's own Python may be older than the project's
        sys.exit("error: the analyser needs Python 3.10 or newer")
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from omni_pipeline.commands import main

    sys.exit(main(["analyze", *sys.argv[1:]]))
