"""Set-up's command line. `scripts/setup.sh` runs it in the checkout, once .venv exists."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.text import one_line
from scripts.installer import venv, work
from scripts.installer.host import find_host
from scripts.installer.plan import make_plan
from scripts.installer.wishes import read_wishes, remember

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    parser = argparse.ArgumentParser("setup.sh", description="Installs what omni_pipeline needs into .venv.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plan", action="store_true", help="only print what would be installed, and why")
    mode.add_argument("--lite", action="store_true", help="also download lite's models while llama.cpp compiles")
    mode.add_argument("--dev", action="store_true", help="only add the tools for tests and lint, to a finished .venv")
    args = parser.parse_args()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, _interrupt)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            os.environ["TMPDIR"] = scratch  # a pip that is stopped leaves its build folders behind
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            _set_up(args, Path(scratch))
    except (OmniError, OSError) as error:
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; run the command again to continue", file=sys.stderr)
        return 130
    return 0


def _set_up(args: argparse.Namespace, scratch: Path) -> None:
    if args.dev:
        print("Installing the tools for tests and lint.", flush=True)
        work.install_dev_tools()
        return
    wishes = read_wishes(os.environ)
    plan = make_plan(find_host(wishes), wishes, venv.contents(), venv.offered)
    print(plan, flush=True)
    if args.plan:
        return
    print(f"The logs are in {venv.LOGS}.", flush=True)
    work.carry_out(plan, scratch, lite=args.lite)
    remember(wishes)


def _interrupt(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # make passes a signal on, so it may come twice
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main())
