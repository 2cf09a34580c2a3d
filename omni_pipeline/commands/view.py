"""What `duplex` prints."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from omni_pipeline.events import Decision, Speech
from omni_pipeline.perf.ledger import Record
from omni_pipeline.runtime.placement import format_cpus
from omni_pipeline.runtime.stage import Event
from omni_pipeline.text import one_line


class View:
    def __init__(self, t2w_profile: bool) -> None:
        self._t2w_profile = t2w_profile

    def notice(self, text: str) -> None:
        print(f"warning: {one_line(text)}", file=sys.stderr)

    def progress(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\x1b[K{text} ...", end="\r", file=sys.stderr)

    def started(self, engine: dict[str, Any]) -> None:
        facts = "; ".join(f"{name}: {value}" for name, value in engine["facts"].items())
        print(one_line(f"engine {engine['engine']}, ready in {engine['load_s']:.1f} s ({facts})"))
        for name, stage in engine["stages"].items():
            pinned = f", CPUs {format_cpus(stage['cpus'])}" if stage["cpus"] else ""
            print(
                f"  {name:8}{stage['device']}, {stage['threads']} threads{pinned}, queue {stage['queue']}", flush=True
            )

    def event(self, event: Event, record: Record | None) -> None:
        if isinstance(event, Decision) and record:
            print(
                f"frame {event.frame:3} {record['ms_total']:6.0f} ms  {event.state:6} {one_line(event.text)}",
                flush=True,
            )
        elif isinstance(event, Speech) and record and self._t2w_profile:
            times = f"flow {record['flow_ms']:.1f} ms, vocoder {record['vocoder_ms']:.1f} ms"
            print(f"token2wav for frame {event.frame}: {times}, {record['duration_s']:.2f} s of speech", flush=True)

    def finished(self, report: Path, folder: Path) -> None:
        document = json.loads(report.read_bytes())
        run, seconds = document["omni_pipeline"], sum(chunk["duration_s"] for chunk in document["audio_chunks"])
        print(f"{run['status']}: {run['frames_done']} frames, {seconds:.2f} s of speech; files in {folder}")
