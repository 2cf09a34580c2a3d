"""Reads a perf_report.json or a stage_timing.jsonl, and refuses in one line what is neither."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.pooled import figure
from omni_pipeline.perf.report import LARGEST, Chunk, FrameRecord, Interruption, JudgeLog, Record, Report, SpanRecord

T = TypeVar("T")

REPORT_NAME = "perf_report.json"
TIMING_NAME = "stage_timing.jsonl"
JUDGE_LOG_NAME = "e2e_timing.jsonl"
JUDGE_META_NAME = "meta.json"
REPORT_VERSION = 1

_EVENTS = ("chunk", "tts", "t2w", "t2w_dequeue")
_SPAN_KINDS = ("compute", "wait", "batch", "blocked")
_DECODER = json.JSONDecoder(strict=False)
_NUMBER = (float, int)
_FLAG = (bool, int)
_KINDS: dict[tuple[type, ...], str] = {
    _NUMBER: "a number",
    _FLAG: "true or false",
    (int,): "a whole number",
    (str,): "text",
    (dict,): "an object",
    (list,): "a list",
}
_OWN_FIELDS = {
    (int,): ("frames_expected", "frames_pushed", "frames_dropped", "pictures_dropped", "frame_samples"),
    (str,): ("engine", "status", "unused_card"),
    (dict,): ("facts", "stages", "settings", "input", "host", "versions", "device_peaks"),
}


def read_report(path: Path) -> Report:
    """Read a report or stage timings. A folder stands for the report in it."""
    path = report_in(path) or path
    try:
        return _parse(path, _text(path))
    except OSError as error:
        reason = f"a folder with neither {REPORT_NAME} nor {TIMING_NAME}" if path.is_dir() else error.strerror
        raise OmniError(f"{path}: {reason}") from None
    except ValueError as error:
        raise OmniError(f"{path}: {error}") from None


def report_in(folder: Path) -> Path | None:
    return next((folder / name for name in (REPORT_NAME, TIMING_NAME) if (folder / name).is_file()), None)


def _text(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), "replace").strip("\ufeff\0 \t\r\n")


def _parse(path: Path, text: str) -> Report:
    document, rest, fault = _first_value(text)
    if isinstance(document, dict) and ("frames" in document or "audio_chunks" in document):
        if _first_value(rest)[0] is not None:
            raise ValueError("holds more than one JSON document: keep each report in a file of its own")
        return _report(path, document)
    if isinstance(document, dict) and "traceEvents" in document:
        raise ValueError(f"a trace, which Perfetto opens; the analyser reads the {REPORT_NAME} beside it")
    if re.match(r'\{\s*"(meta|frames|audio_chunks)"', text) and fault:
        raise ValueError(f"the report is cut short or damaged ({fault})")
    if path.name == JUDGE_LOG_NAME:
        raise ValueError(f"the judge's own log: name its folder, or the {TIMING_NAME} beside it")
    timing, unreadable = _timing(text)
    if timing:
        return Report(path, timing_only=True, timing=timing, unreadable_lines=unreadable, judge_log=_judge_log(path))
    raise ValueError(f"neither a {REPORT_NAME} nor a {TIMING_NAME}" if text else "the file is empty")


def _first_value(text: str) -> tuple[object, str, str]:
    """The first JSON value and what follows it, or else why there is none."""
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError) as error:
        # A report whose last line is torn off lacks only its closing brace.
        with suppress(ValueError, RecursionError):
            if text.endswith("]") and "audio_chunks" in (value := _DECODER.decode(text + "}")):
                return value, "", ""
        return None, "", str(error)
    return value, text[end:].lstrip(), ""


def _timing(text: str, events: tuple[str, ...] = _EVENTS) -> tuple[list[Record], int]:
    """The records, and a count of the lines that are no JSON. The last may be torn, and is not counted."""
    records = []
    unreadable = 0
    lines = text.replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        try:
            record = _DECODER.decode(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            if line.strip() and number < len(lines):
                unreadable += 1
            continue
        if isinstance(record, dict) and record.get("event") in events:
            records.append(record)
    return records, unreadable


def _judge_log(timing: Path) -> JudgeLog | None:
    """The judge's own files, if these stage timings lie in the folder of one of its sessions."""
    log_path = timing.with_name(JUDGE_LOG_NAME)
    meta_path = timing.with_name(JUDGE_META_NAME)
    if timing.name != TIMING_NAME or not log_path.is_file():
        return None
    records, unreadable = _timing(_text(log_path), ("chunk", "wav"))
    meta = _first_value(_text(meta_path))[0] if meta_path.is_file() else {}
    if unreadable or not isinstance(meta, dict):
        raise ValueError(f"the judge's {JUDGE_LOG_NAME if unreadable else JUDGE_META_NAME} beside it is damaged")
    chunks = [record for record in records if record["event"] == "chunk"]
    wavs = [record for record in records if record["event"] == "wav"]
    dropped = max([figure(meta, "input_dropped_count"), *(figure(chunk, "dropped_before") for chunk in chunks)])
    return JudgeLog(chunks, wavs, int(dropped), 1000 * figure(meta, "send_interval_s") or None)


def _report(path: Path, document: Record) -> Report:
    meta = _get(document, "meta", (dict,)) or {}
    own = _get(document, "omni_pipeline", (dict,)) or {}
    if (_get(own, "version", (int,)) or 0) > REPORT_VERSION:
        raise ValueError(f"report version {own['version']} needs a newer omni_pipeline (this reads {REPORT_VERSION})")
    _get(meta, "stream_interval_ms", _NUMBER)
    _get(meta, "use_tts", _FLAG)
    _check_own(own)
    report = Report(path, meta=meta, own=own)
    report.frames = _rows(document, "frames", _frame)
    report.chunks = _rows(document, "audio_chunks", _chunk)
    report.timing = _rows(document, "stage_timing", lambda row, _: row)
    report.spans = _spans(_get(document, "spans", (list,)) or [])
    report.interruptions = _rows(document, "interruptions", _interruption)
    if not own and not report.timing:
        report.timing = _timing_beside(report)
    return report


def _check_own(own: Record) -> None:
    for kinds, keys in _OWN_FIELDS.items():
        for key in keys:
            _get(own, key, kinds)
    for name in own.get("stages") or ():
        stage = _get(own["stages"], name, (dict,), required=True)
        for key, kind in (("queue", int), ("threads", int), ("device", str)):
            _get(stage, key, (kind,), required=True)
        _get(stage, "cpus", (list,))
    _get(own.get("settings") or {}, "sampling", (dict,))
    chosen = _get(own.get("settings") or {}, "stages", (dict,)) or {}
    for name in chosen:
        _get(chosen, name, (dict,))
    for key in ("cpus", "cpu_quota"):
        _get(own.get("host") or {}, key, (int,))
    for key in ("force_listen_count", "gpu_layers", "tts_gpu_layers", "max_slices"):
        _get(own.get("settings") or {}, key, (int,))


def _timing_beside(report: Report) -> list[Record]:
    """llama.cpp-omni keeps stage times in a second file, which is taken only if it tells of the same speech."""
    beside = report.path.with_name(TIMING_NAME)
    if report.path.name != REPORT_NAME or not beside.is_file():
        return []
    timing, _ = _timing(_text(beside))
    lengths = [record.get("duration_ms") for record in timing if record["event"] == "t2w"]
    same = len(lengths) >= len(report.chunks) > 0 and all(
        isinstance(ms, _NUMBER) and abs(ms - 1000 * chunk.seconds) < 1
        for ms, chunk in zip(lengths, report.chunks, strict=False)
    )
    return timing if same else []


def _get(row: Record, key: str, kinds: tuple[type, ...], *, required: bool = False) -> Any:
    value = row.get(key)
    if type(value) is float and kinds == (int,) and value.is_integer():  # as a data frame saves whole numbers
        value = row[key] = int(value)
    if value is None:
        if required:
            raise ValueError(f"{key} is missing")
    elif type(value) not in kinds or (int in kinds and not abs(value) < LARGEST):
        raise ValueError(f"{key} should be {_KINDS[kinds]}, not {json.dumps(value)[:40]}")
    return value


def _rows(document: Record, key: str, convert: Callable[[Record, int], T]) -> list[T]:
    rows = []
    for index, row in enumerate(_get(document, key, (list,)) or ()):
        if not isinstance(row, dict):
            raise ValueError(f"{key}[{index}] should be an object")
        try:
            rows.append(convert(row, index))
        except ValueError as error:
            raise ValueError(f"{key}[{index}].{error}") from None
    return rows


def _frame(row: Record, index: int) -> FrameRecord:
    ok = _get(row, "ok", _FLAG)
    number = _get(row, "frame_id", (int,))
    return FrameRecord(
        number=index + 1 if number is None else number,
        push=_get(row, "t_push_ms", _NUMBER),
        done=_get(row, "t_done_ms", _NUMBER),
        total=_get(row, "ms_total", _NUMBER, required=True) if ok else None,
        decode=_get(row, "ms_decode", _NUMBER, required=True) if ok else None,
        speak=bool(_get(row, "is_speak", _FLAG)),
        idle=bool(_get(row, "is_idle", _FLAG)),
        turn=_get(row, "speak_turn_id", (int,)),
        text=_get(row, "text", (str,)),
    )


def _chunk(row: Record, _: int) -> Chunk:
    return Chunk(
        complete=_get(row, "t_complete_ms", _NUMBER, required=True),
        seconds=_get(row, "duration_s", _NUMBER, required=True),
        final=bool(_get(row, "is_final", _FLAG)),
        turn=_get(row, "audio_turn_id", (int,)),
        source=_get(row, "src_cnt", (int,)),
        rms=_get(row, "rms", _NUMBER),
    )


def _interruption(row: Record, _: int) -> Interruption:
    time = _get(row, "t_ms", _NUMBER, required=True)
    return Interruption(time, turn=_get(row, "turn", (int,)), heard_s=_get(row, "heard_s", _NUMBER))


def _spans(rows: list[Any]) -> list[SpanRecord]:
    """Check and convert the rows in place, since a long run has millions."""
    for index, row in enumerate(rows):
        try:
            span = rows[index] = SpanRecord._make(row[:6])
            sound = type(span.stage) is str and span.kind in _SPAN_KINDS and type(span.frame) in _NUMBER
            sound = sound and -LARGEST < span.start <= span.end < LARGEST
        except (TypeError, KeyError):
            sound = False
        if not sound:
            raise ValueError(f"spans[{index}] should be [stage, kind, frame, start, end, label]")
    return rows
