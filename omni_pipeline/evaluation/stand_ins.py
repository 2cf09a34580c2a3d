"""What the harness's three programs do, on our engine: a loop of JSON lines for questions, a manifest for speech."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipeline import Engine, OmniError
from omni_pipeline.evaluation.frames import read_sound
from omni_pipeline.evaluation.questions import Asker
from omni_pipeline.evaluation.seats import in_every_seat
from omni_pipeline.evaluation.speech import cloning, speak
from omni_pipeline.inputs import Language
from omni_pipeline.media.pictures import read_picture

Reply = dict[str, object]

_log = logging.getLogger(__name__)


def answer_requests(
    engine: Engine, lines: Iterable[bytes], send: Callable[[Reply], None], defaults: Mapping[str, int]
) -> None:
    """Until `quit`, or the end of the input. `defaults` has the `n_predict` and `max_slice_nums` of the flags."""
    with closing(Asker(engine)) as asker:
        send({"type": "ready"})
        for line in filter(bytes.strip, lines):
            try:
                request = json.loads(line)
            except (ValueError, RecursionError) as error:
                send({"type": "error", "error": f"bad json: {error}"})
                continue
            match request:
                case {"type": "quit"}:
                    return
                case {"type": "ping"}:
                    send({"type": "pong"})
                case {"type": "infer"}:
                    send({"type": "result", "id": request.get("id", ""), **_infer(asker, {**defaults, **request})})
                case _:
                    send({"type": "error", "error": "unknown type: it should be infer, ping or quit"})
            if engine.stall:  # the harness restarts a program that has ended
                raise engine.stall


def _infer(asker: Asker, request: Mapping[str, Any]) -> Reply:
    try:
        prompt, slices = request.get("prompt"), request["max_slice_nums"]
        if not isinstance(prompt, str) or type(slices) is not int:
            raise OmniError("prompt should be a text, and max_slice_nums a whole number")
        pictures = [read_picture(path) for path in _paths(request, "frames")]
        sounds = [read_sound(path) for path in _paths(request, "audios")]
        reply, _ = asker.ask(pictures, sounds, prompt, request["n_predict"], max(slices, 1))
    except OmniError as error:
        _log.warning("%s: %s", request.get("id"), error)
        return {"ok": False, "error": str(error)}
    return {"ok": True, "response": reply}


def _paths(request: Mapping[str, Any], name: str) -> list[Path]:
    paths = request.get(name) or []
    if not isinstance(paths, list) or not all(isinstance(path, str) and "\0" not in path for path in paths):
        raise OmniError(f"{name} should be a list of paths")
    return [Path(path).absolute() for path in paths]  # so that none is -, which would read the requests


class ManifestLine(NamedTuple):
    clip: Path
    prompt_bundle: Path | None
    text: str
    output: Path


def read_manifest(path: Path) -> list[ManifestLine]:
    lines = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        match line.split("\t"):
            case [clip, bundle, text, output, *_] if not line.startswith("#"):
                lines.append(ManifestLine(Path(clip), Path(bundle) if bundle else None, text, Path(output)))
            case fields if line.strip() and not line.startswith("#"):
                _log.warning("%s, line %d is left out: it has %d fields, not 4", path, number, len(fields))
    if not lines:
        raise OmniError(f"{path}: no line has a clip, a prompt bundle, a text and an output, separated by tabs")
    return lines


def speak_manifest(engine: Engine, lines: Sequence[ManifestLine], language: Language) -> int:
    """Return how many failed. Each of those is logged, and leaves no file."""

    def in_one_voice(run: Sequence[ManifestLine]) -> Iterator[tuple[Path, OmniError | None]]:
        options = None
        for line in run:
            try:
                options = options or cloning(engine, line.clip, line.prompt_bundle)
                line.output.parent.mkdir(parents=True, exist_ok=True)
                speak(engine, options, line.text, language, line.output)
                yield line.output, None
            except OmniError as error:
                yield line.output, error

    runs = [list(run) for _, run in groupby(lines, lambda line: (line.clip, line.prompt_bundle))]
    failed = 0
    with closing(in_every_seat(engine, runs, in_one_voice)) as outcomes:
        for number, (output, error) in enumerate(outcomes, 1):
            _log.info("[%d/%d] %s%s", number, len(lines), output, f" failed: {error}" if error else "")
            failed += error is not None
    return failed
