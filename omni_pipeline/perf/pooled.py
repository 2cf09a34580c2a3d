"""The Ascend challenge's score: stage time over speech, pooled over the middle frames of each turn."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from omni_pipeline.perf.report import LARGEST, Record

STAGES = ("encode", "llm_prefill", "llm_decode", "tts", "token2wav")


class Cost(NamedTuple):
    """The stage times of one frame that gave speech. Like the judge, it keeps tenths of a millisecond."""

    number: int
    audio_ms: float
    compute_ms: float
    stage_ms: dict[str, float]
    wavs: int
    final: bool
    has_chunk: bool  # false: nothing is known of its encoders and LLM


class Pooled(NamedTuple):
    frames: list[Cost]
    core: list[Cost]  # neither the first nor the last of a turn

    @property
    def scored(self) -> list[Cost]:
        return self.core or self.frames

    @property
    def rtf(self) -> float:
        return self._per_audio(cost.compute_ms for cost in self.scored)

    @property
    def stage_rtf(self) -> dict[str, float]:
        return {stage: self._per_audio(cost.stage_ms[stage] for cost in self.scored) for stage in STAGES}

    def _per_audio(self, times: Iterable[float]) -> float:
        return round(sum(times) / sum(cost.audio_ms for cost in self.scored), 4)


def figure(record: Record, key: str) -> float:
    """A field of a stage timing. What is missing or unreadable counts as 0."""
    try:
        value = float(record.get(key) or 0)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return value if abs(value) < LARGEST else 0.0


def by_frame(timing: Iterable[Record], event: str) -> dict[int, list[Record]]:
    key = "cnt" if event == "chunk" else "src_cnt"
    groups: dict[int, list[Record]] = {}
    for record in timing:
        if record.get("event") == event and record.get(key) is not None:
            groups.setdefault(int(figure(record, key)), []).append(record)
    return groups


def pool(timing: list[Record]) -> Pooled | None:
    """The cost of each frame that gave speech, or None if no speech was timed."""
    chunks = by_frame(timing, "chunk")
    tts = by_frame(timing, "tts")
    frames: list[Cost] = []
    core = []
    for number, records in sorted(by_frame(timing, "t2w").items()):
        wavs = [record for record in records if figure(record, "duration_ms")]
        audio_ms = round(sum(figure(wav, "duration_ms") for wav in wavs), 1)
        if audio_ms <= 0:
            continue
        chunk = chunks.get(number, [{}])[-1]
        times = (
            max(figure(chunk, "vpm_ms"), figure(chunk, "apm_ms")),
            figure(chunk, "llm_prefill_ms"),
            figure(chunk, "cost_llm_ms"),
            sum(figure(record, "tts_ms") for record in tts.get(number, ())),
            sum(figure(wav, "token2wav_ms") for wav in wavs),
        )
        stage_ms = {stage: round(ms, 1) for stage, ms in zip(STAGES, times, strict=True)}
        final = any(wav.get("is_final") for wav in wavs)
        compute_ms = round(sum(times), 1)
        cost = Cost(number, audio_ms, compute_ms, stage_ms, wavs=len(wavs), final=final, has_chunk=bool(chunk))
        if frames and not frames[-1].final and not final:
            core.append(cost)
        frames.append(cost)
    return Pooled(frames, core) if frames else None
