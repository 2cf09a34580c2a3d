"""What is said of one run, and in which order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.remarks import Remark, notes, warnings
from omni_pipeline.perf.show.blocks import Heading, PageBlock, Paragraph, Table, Tiles
from omni_pipeline.perf.show.charts import charts
from omni_pipeline.perf.show.conclusion import conclusion, unfair_verdict
from omni_pipeline.perf.show.wording import Wording, number
from omni_pipeline.perf.upstream import Upstream

_TONES = {"note": "note", "warning": "warning", "limit": "fail"}


def text_blocks(analysis: Analysis, broken: Sequence[Remark], say: Wording) -> Iterator[PageBlock]:
    """The page for a terminal, which shows the end, so the conclusion comes last."""
    yield Heading(say("title"), level=1)
    yield from _details(analysis, say, most_turns=12, most_characters=60)
    if lines := remark_lines("note", notes(analysis), say) + _faults(analysis, broken, say):
        yield Heading(say("findings"))
        yield from lines
    yield Heading(say("conclusion"))
    yield from conclusion(analysis, say)


def html_blocks(analysis: Analysis, broken: Sequence[Remark], say: Wording) -> Iterator[PageBlock]:
    yield Heading(say("title"), level=1)
    yield _tiles(analysis, say)
    yield from conclusion(analysis, say)
    yield from _faults(analysis, broken, say)
    yield from charts(analysis, say)
    yield Heading(say("run"))
    yield from remark_lines("note", notes(analysis), say)
    yield from _details(analysis, say, most_turns=200, most_characters=1000)


def remark_lines(kind: str, remarks: Iterable[Remark], say: Wording, prefix: str = "") -> list[Paragraph]:
    return [Paragraph(say(kind, text=prefix + say.remark(remark)), _TONES[kind]) for remark in remarks]


def share_table(stage_rtf: Mapping[str, float], say: Wording) -> Iterator[Table]:
    if total := sum(stage_rtf.values()):
        rows = [(stage, number(share, 4), f"{share / total:.0%}") for stage, share in stage_rtf.items()]
        yield Table(say("share_columns").split("|"), rows, range(1, 3))


def _faults(analysis: Analysis, broken: Sequence[Remark], say: Wording) -> list[Paragraph]:
    return remark_lines("warning", warnings(analysis), say) + remark_lines("limit", broken, say)


def _tiles(analysis: Analysis, say: Wording) -> Tiles:
    """The headline figures that the run defines."""
    name, rtf = analysis.rtf
    upstream = analysis.upstream
    seeded = say("on_seeded") if analysis.report.seeded else ""
    figures = [(say(name) + seeded, number(rtf, 2), "")]
    if upstream and not analysis.report.unpaced:
        figures.append((say("llm_p50_ms"), number(upstream.llm_p50_ms), ""))
    if analysis.has_first_audio:
        figures.append((say("heard_p50_ms"), number(analysis.first_audio.p50_ms), ""))
    if analysis.playback:
        figures.append((say("longest_gap_ms"), number(analysis.playback.longest_gap_ms), ""))
    if analysis.speech.cut_turns:
        figures.append((say("cut_turns"), str(analysis.speech.cut_turns), ""))
    if upstream and not unfair_verdict(analysis):
        failed = say("separator").join(say(check) for check, passed in upstream.checks.items() if passed is False)
        figures.append((failed or say("upstream"), say(upstream.verdict), upstream.verdict))
    return Tiles(figures)


def _details(analysis: Analysis, say: Wording, *, most_turns: int, most_characters: int) -> Iterator[PageBlock]:
    yield Table((), list(_run(analysis, say)))
    if analysis.upstream:
        yield from _upstream(analysis.upstream, unfair_verdict(analysis), say)
    yield from _speed(analysis, say)
    if analysis.report.spans:
        yield from _stages(analysis, say)
    if analysis.turns:
        yield from _listener(analysis, say, most_turns, most_characters)


def _listing(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(values.items()))


def _run(analysis: Analysis, say: Wording) -> Iterator[tuple[str, str]]:
    report = analysis.report
    unknown = say("unrecorded")
    stages = report.part("stages").values()
    traits = f" ({_listing(report.traits)})" if report.traits else ""
    threads = sorted({stage["threads"] for stage in stages}) or [report.meta.get("n_threads", -1)]
    yield say("file"), str(report.path)
    yield say("engine"), (report.engine or unknown) + traits
    yield say("model"), str(report.meta.get("llm_path", unknown))
    yield say("device"), ", ".join(sorted({stage["device"] for stage in stages})) or unknown
    yield say("threads"), unknown if threads == [-1] else ", ".join(map(str, threads))
    yield say("seed"), str(report.part("settings").get("seed", unknown))
    yield say("versions"), _listing(report.part("versions")) or unknown
    if report.own:
        yield say("host"), _listing(report.part("host"))
        yield say("memory"), f"{report.own.get('peak_memory_mb', '-')} MB"
        yield say("input"), str(report.part("input").get("name", unknown))
    for device, peaks in report.part("device_peaks").items():
        yield device, _listing(peaks) if isinstance(peaks, dict) else str(peaks)
    key = "frame_counts" if analysis.frames.expected else "frame_counts_open"
    yield say("frames"), say(key, **analysis.frames._asdict())
    if analysis.upstream:
        speak = sum(frame.talks for frame in report.frames)
        idle = sum(frame.idle for frame in report.frames)
        pace = say("no_interval") if report.unpaced else say("interval", ms=analysis.upstream.interval_ms)
        listen = len(report.frames) - speak - idle
        yield "", say("frame_states", listen=listen, speak=speak, idle=idle, pace=pace)


def _upstream(up: Upstream, unfair: bool, say: Wording) -> Iterator[PageBlock]:
    def line(key: str, digits: int, unit: str, **values: float | None) -> str:
        return say(key, **{name: number(value, digits, unit) for name, value in values.items()})

    llm = line(
        "llm_line", 1, "ms", p50=up.llm_p50_ms, p95=up.llm_p95_ms, most=up.llm_max_ms, decode=up.llm_mean_decode_ms
    )
    first = line("first_audio_line", 0, "ms", p50=up.first_audio_p50_ms, p95=up.first_audio_p95_ms)
    after = up.decision_to_audio_p50_ms
    if after is not None and after >= 0:  # it is negative where upstream pairs speech with a later decision
        first += line("after_decision", 0, "ms", p50=after, p95=up.decision_to_audio_p95_ms)
    marks = {True: say("pass"), False: say("fail"), None: say("skip")}
    rows = [
        (say("llm"), marks[up.checks["llm"]], llm),
        (say("first_audio"), marks[up.checks["first_audio"]], first),
        (say("tts_rtf"), marks[up.checks["tts_rtf"]], number(up.tts_rtf, 2)),
        (say("e2e_rtf"), "", number(up.e2e_rtf, 2)),
        (say("turns"), "", say("turn_counts", speak=up.speak_turns, audio=up.audio_turns, matched=up.matched_turns)),
        (say("chunks"), "", line("chunk_line", 2, "s", least=up.chunk_min_s, p50=up.chunk_p50_s, most=up.chunk_max_s)),
    ]
    yield Heading(say("upstream"))
    yield Table((), rows)
    yield Paragraph(say("verdict_line", verdict=say(up.verdict), code=up.exit_code), "note" if unfair else up.verdict)


def _speed(analysis: Analysis, say: Wording) -> Iterator[PageBlock]:
    if analysis.pooled or analysis.compute_rtf:
        yield Heading(say("speed"))
    if analysis.compute_rtf:
        yield Paragraph(say("compute_line", rtf=analysis.compute_rtf, speech_s=analysis.report.speech_s))
    if pooled := analysis.pooled:
        yield Paragraph(say("pooled_line", rtf=pooled.rtf, scored=len(pooled.scored), count=len(pooled.frames)))
    yield from share_table(analysis.stage_rtf, say)
    if analysis.report.timing_only and analysis.pooled and analysis.validity and analysis.validity.eligible:
        yield Paragraph(say("judge_passed"), "pass")


def _stages(analysis: Analysis, say: Wording) -> Iterator[PageBlock]:
    places = analysis.report.part("stages")
    rows = []
    for name, stage in analysis.stages.items():
        times = [number(ms) for ms in (stage.compute_ms, stage.wait_ms, stage.blocked_ms)]
        place = [str(places.get(name, {}).get(key, "-")) for key in ("device", "threads", "queue")]
        rows.append([name, *times, number(stage.load, 2), *place])
    yield Heading(say("stages"))
    yield Table(say("stage_columns").split("|"), rows, range(1, 8))
    yield Paragraph(say("load_meaning"), "note")


def _listener(analysis: Analysis, say: Wording, most_turns: int, most_characters: int) -> Iterator[PageBlock]:
    first = analysis.first_audio
    yield Heading(say("listener"))
    if analysis.has_first_audio:
        key = "heard_line_lite" if analysis.report.lite else "heard_line"
        yield Paragraph(say(key, p50=number(first.p50_ms, 0, "ms"), p95=number(first.p95_ms, 0, "ms")))
    if playback := analysis.playback:
        yield Paragraph(say("gaps" if playback.gaps else "no_gaps", **playback._asdict()))
    if analysis.speech.cut_turns:
        yield Paragraph(say("cut_line", **analysis.speech._asdict()))
    rows = []
    for turn in analysis.turns[:most_turns]:
        text = turn.text.strip()
        if len(text) > most_characters:
            text = f"{text[:most_characters]}..."
        frame = number(turn.frames[0].number if turn.frames else None)
        if turn.cut_at_s is not None:
            text = say("cut_text", text=text, made_s=turn.seconds).strip()
        wait = number(turn.first_audio_ms if analysis.has_first_audio else None)
        rows.append((frame, number(turn.heard_s, 2), wait, number(turn.buffer_ms), text))
    yield Table(say("turn_columns").split("|"), rows, range(4))
    if left_out := len(analysis.turns) - len(rows):
        yield Paragraph(say("more_turns", count=left_out), "note")
