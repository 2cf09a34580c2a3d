"""The final judge's checks of one input, under its own codes. A run that fails any of them gets no score."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from omni_pipeline.perf.pooled import Pooled, by_frame, figure
from omni_pipeline.perf.report import JudgeLog, Record, Report

_CORE_CODES = 26
_CORE_RATE = 24_000  # and so the samples in a core frame's one WAV
_EARLIEST_WAV_MS = -5  # from the start of its frame
_FRAME_MS = 1000
_WRONG_CODE_COUNT = "TTS_NONFINAL_TOKEN_COUNT_NOT_26"

Fault = tuple[str, int | None]  # a code, and the frame at which it was found


class Validity(NamedTuple):
    """Each failed check's code, with its frames. A fault of the whole run has none."""

    invalid: dict[str, list[int]]
    late: dict[str, list[int]]
    unchecked: list[str]  # the codes that this run's files cannot settle

    @property
    def eligible(self) -> bool:
        return not self.invalid and not self.late


def check_validity(report: Report, pooled: Pooled | None) -> Validity | None:
    """None for a run of another kind than the judge's, which is paced, spoken and never interrupted."""
    if report.lite or report.unpaced or report.interruptions or not report.speech_on or not report.timing:
        return None
    inputs = _inputs(report)
    core = [cost.number for cost in pooled.core] if pooled else []
    faults = [*_input_faults(report, inputs), *_record_faults(report, inputs), *_core_faults(report, inputs, core)]
    if report.judge_log:
        faults += _file_faults(report, report.judge_log)
    unchecked = list(_unchecked(report, inputs))
    invalid = _by_code(fault for fault in faults if fault[0] not in unchecked)
    return Validity(invalid, _by_code(_queue_faults(report)), unchecked)


def _inputs(report: Report) -> list[Record]:
    """The frames that were sent, as the judge's log has them. Without that log, the run's own files stand in."""
    if report.judge_log:
        return report.judge_log.chunks
    modes = dict.fromkeys(by_frame(report.timing, "tts"), "SPEAK")
    if report.own:
        modes = {frame.number: "SPEAK" if frame.talks else "LISTEN" for frame in report.frames}
    return [
        {"stage_cnt": chunk.get("cnt"), "mode": modes.get(int(figure(chunk, "cnt")))} | chunk
        for chunk in _records(report, "chunk")
    ]


def _input_faults(report: Report, inputs: list[Record]) -> Iterator[Fault]:
    dropped = report.judge_log.dropped if report.judge_log else report.own.get("frames_dropped")
    if dropped:
        yield "INPUT_CHUNK_DROPPED", None
    wavs = by_frame(report.timing, "t2w")
    for frame in inputs:
        number = _whole(frame, "cnt")
        if number is None or _whole(frame, "stage_cnt") is None:
            yield "SRC_CNT_MISSING", number
        elif _whole(frame, "stage_cnt") != number:
            yield "SRC_CNT_MISMATCH", number
        for medium in ("audio", "vision"):
            if frame.get(f"{medium}_expected") and not frame.get(f"{medium}_ok"):
                yield f"MEDIA_{medium.upper()}_MISSING", number
        if frame.get("mode") == "SPEAK" and number not in wavs:
            yield "SPEAK_NO_WAV", number
    if report.own.get("pictures_dropped"):
        yield "MEDIA_VISION_MISSING", None


def _record_faults(report: Report, inputs: list[Record]) -> Iterator[Fault]:
    sent = {_whole(frame, "cnt") for frame in inputs}
    for record in (*_records(report, "tts"), *_records(report, "t2w")):
        number = _whole(record, "src_cnt")
        if number is None:
            yield "SRC_CNT_MISSING", None
        elif number not in sent:
            yield "SRC_CNT_NOT_FOUND", number
    names = _wav_names(report)
    if len(set(names)) < len(names):
        yield "DUPLICATE_WAV_ID", None
    for record in _records(report, "t2w_dequeue"):
        if figure(record, "distinct_src_cnt") > 1:
            yield "T2W_MIXED_SRC_BATCH", _whole(record, "src_cnt")


def _core_faults(report: Report, inputs: list[Record], core: list[int]) -> Iterator[Fault]:
    sent = {_whole(frame, "cnt"): frame for frame in inputs}
    all_calls = by_frame(report.timing, "tts")
    all_wavs = by_frame(report.timing, "t2w")
    for number in core:
        calls = all_calls.get(number, [])
        call = calls[0] if calls else {}
        wavs = [wav for wav in all_wavs[number] if figure(wav, "duration_ms")]
        rates = {figure(wav, "sample_rate") for wav in wavs if wav.get("sample_rate") is not None}
        passed = {
            "CORE_MODE_NOT_SPEAK": sent.get(number, {}).get("mode") == "SPEAK",
            "CORE_CHUNK_COUNT_NOT_ONE": number in sent,
            "CORE_TTS_COUNT_NOT_ONE": len(calls) == 1,
            "CORE_WAV_COUNT_NOT_ONE": len(wavs) == 1,
            "CORE_WAV_NOT_24000_SAMPLES": sum(figure(wav, "n_samples") for wav in wavs) == _CORE_RATE,
            "CORE_WAV_NOT_24000_HZ": rates == {_CORE_RATE},
            _WRONG_CODE_COUNT: _whole(call, "generated_audio_tokens") in (None, _CORE_CODES),
            "TTS_GENERATION_FAILED": call.get("generation_ok") is not False,
        }
        yield from ((code, number) for code, ok in passed.items() if not ok)


def _file_faults(report: Report, log: JudgeLog) -> Iterator[Fault]:
    """What only the judge can see: which WAVs it found, and when."""
    recorded = set(_wav_names(report))
    if recorded and recorded != {str(wav["file"]) for wav in log.wavs if wav.get("file")}:
        yield "WAV_INTEGRITY_MISMATCH", None
    speaking = [frame for frame in log.chunks if frame.get("mode") == "SPEAK"]
    by_number = {_whole(frame, "cnt"): frame for frame in speaking}
    by_index = {_whole(frame, "chunk_idx"): frame for frame in speaking}
    first_wavs: dict[int | None, tuple[Record, Record]] = {}
    for wav in log.wavs:
        frame = by_number.get(_whole(wav, "src_cnt")) or by_index.get(_whole(wav, "last_speak_chunk_idx"))
        if frame:
            first_wavs.setdefault(_whole(frame, "cnt"), (frame, wav))
    for number, (frame, wav) in first_wavs.items():
        if figure(wav, "t_poll_ms") - figure(frame, "t_recv_ms") < _EARLIEST_WAV_MS:
            yield "NEGATIVE_CAUSAL_LATENCY", number


def _queue_faults(report: Report) -> Iterator[Fault]:
    for record in _records(report, "t2w_dequeue"):
        number = _whole(record, "src_cnt")
        if record.get("cross_src_backlog"):
            yield "T2W_CROSS_SRC_QUEUE_BACKLOG", number
        if figure(record, "oldest_wait_ms") >= (report.interval_ms or _FRAME_MS):
            yield "T2W_QUEUE_DEADLINE_MISS", number


def _unchecked(report: Report, inputs: list[Record]) -> Iterator[str]:
    """The judge skips a check whose field is left out, so a pass says less where these are many."""
    if not report.judge_log:
        yield from ("WAV_INTEGRITY_MISMATCH", "NEGATIVE_CAUSAL_LATENCY")
    if not report.judge_log and not report.own:
        yield "INPUT_CHUNK_DROPPED"
    if not report.own and not any("audio_expected" in frame or "vision_expected" in frame for frame in inputs):
        yield from ("MEDIA_AUDIO_MISSING", "MEDIA_VISION_MISSING")
    counted = any("generated_audio_tokens" in record for record in _records(report, "tts"))
    if not counted or report.skips_spare_code:
        yield _WRONG_CODE_COUNT
    if not _records(report, "t2w_dequeue"):
        yield from ("T2W_CROSS_SRC_QUEUE_BACKLOG", "T2W_QUEUE_DEADLINE_MISS")


def _by_code(faults: Iterable[Fault]) -> dict[str, list[int]]:
    frames: dict[str, set[int | None]] = {}
    for code, number in faults:
        frames.setdefault(code, set()).add(number)
    return {code: sorted(number for number in numbers if number is not None) for code, numbers in frames.items()}


def _records(report: Report, event: str) -> list[Record]:
    return [record for record in report.timing if record.get("event") == event]


def _wav_names(report: Report) -> list[str]:
    return [str(record["wav"]) for record in _records(report, "t2w") if record.get("wav")]


def _whole(record: Record, key: str) -> int | None:
    return None if record.get(key) is None else int(figure(record, key))
