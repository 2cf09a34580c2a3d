"""What is said of one run, and in which order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from omni_pipeline.perf.advice import advise
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.findings import Finding, notes, warnings
from omni_pipeline.perf.show.blocks import Block, Heading, Line, Table, Tiles
from omni_pipeline.perf.show.charts import charts
from omni_pipeline.perf.show.words import Words, number
from omni_pipeline.perf.upstream import Upstream

_ROOM_IN_TEXT, _ROOM_IN_HTML = (12, 60), (200, 1000)  # turns, and characters of each


def text_blocks(analysis: Analysis, broken: Sequence[Finding], say: Words) -> list[Block]:
    """A terminal shows the end, so the conclusion comes last."""
    findings = list(_findings(analysis, broken, say))
    return [
        Heading(say("title"), 1),
        *_details(analysis, _ROOM_IN_TEXT, say),
        *[Heading(say("findings"))] * bool(findings),
        *findings,
        Heading(say("conclusion")),
        *conclusion(analysis, say),
    ]


def html_blocks(analysis: Analysis, broken: Sequence[Finding], say: Words) -> list[Block]:
    findings = list(_findings(analysis, broken, say))
    return [
        Heading(say("title"), 1),
        _tiles(analysis, say),
        *conclusion(analysis, say),
        *(line for line in findings if line.tone != "note"),
        *charts(analysis, say),
        Heading(say("run")),
        *(line for line in findings if line.tone == "note"),
        *_details(analysis, _ROOM_IN_HTML, say),
    ]


def conclusion(analysis: Analysis, say: Words) -> Iterator[Line]:
    advice = advise(analysis)
    if advice.stage is None or advice.load is None:
        yield Line(say("no_bottleneck"), "advice")
    else:
        stage = advice.stage if analysis.stages else say(advice.stage)
        yield Line(
            say("bottleneck" if advice.load < 1 else "bottleneck_behind", stage=stage, load=advice.load), "advice"
        )
    yield Line(say("next", setting=advice.setting, reason=say.finding(advice.reason)), "advice")


def _tiles(analysis: Analysis, say: Words) -> Tiles:
    (name, rtf), upstream, playback = analysis.rtf, analysis.upstream, analysis.playback
    figures = [(say(name) + say("on_seeded") * analysis.report.seeded, number(rtf, 2), "")]
    if upstream:
        figures += [
            (say("llm_p50_ms"), number(upstream.llm_p50_ms), ""),
            (say("heard_p50_ms"), number(analysis.first_audio.p50_ms), ""),
            (say("longest_gap_ms"), number(playback.longest_gap_ms if playback else None), ""),
            (say("upstream"), say(upstream.verdict), upstream.verdict),
        ]
    return Tiles(figures)


def _findings(analysis: Analysis, broken: Sequence[Finding], say: Words) -> Iterator[Line]:
    kinds = (("note", "note", notes(analysis)), ("warning", "warning", warnings(analysis)), ("limit", "fail", broken))
    for key, tone, found in kinds:
        yield from (Line(say(key, text=say.finding(each)), tone) for each in found)


def _details(analysis: Analysis, room: tuple[int, int], say: Words) -> Iterator[Block]:
    yield Table((), list(_run(analysis, say)))
    if analysis.upstream:
        yield from _upstream(analysis.upstream, say)
    yield from _speed(analysis, say)
    yield from _stages(analysis, say)
    yield from _listener(analysis, room, say)


def _listing(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(values.items()))


def _run(analysis: Analysis, say: Words) -> Iterator[tuple[str, str]]:
    report, unknown = analysis.report, say("unrecorded")
    facts, stages = report.part("facts"), report.part("stages").values()
    traits = _listing({name: facts[name] for name in ("backend", "weights", "llm size") if name in facts})
    threads = sorted({stage["threads"] for stage in stages}) or [report.meta.get("n_threads", -1)]
    yield say("file"), str(report.path)
    yield say("engine"), (report.engine or unknown) + f" ({traits})" * bool(traits)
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
    yield (
        say("frames"),
        say("frame_counts" if analysis.frames.expected else "frame_counts_open", **analysis.frames._asdict()),
    )
    if analysis.upstream:
        speak, idle = sum(frame.talks for frame in report.frames), sum(frame.idle for frame in report.frames)
        listen, interval = len(report.frames) - speak - idle, analysis.upstream.interval_ms
        yield "", say("frame_states", listen=listen, speak=speak, idle=idle, interval=interval)


def _upstream(up: Upstream, say: Words) -> Iterator[Block]:
    def line(key: str, digits: int, unit: str, **values: float | None) -> str:
        return say(key, **{name: number(value, digits, unit) for name, value in values.items()})

    llm = line(
        "llm_line", 1, "ms", p50=up.llm_p50_ms, p95=up.llm_p95_ms, most=up.llm_max_ms, decode=up.llm_mean_decode_ms
    )
    after = {"after50": up.decision_to_audio_p50_ms, "after95": up.decision_to_audio_p95_ms}
    first = line("first_audio_line", 0, "ms", p50=up.first_audio_p50_ms, p95=up.first_audio_p95_ms, **after)
    checked = {"llm": llm, "first_audio": first, "tts_rtf": number(up.tts_rtf, 2)}
    marks = {True: say("pass"), False: say("fail"), None: say("skip")}
    rows = [
        *((say(name), marks[up.checks[name]], text) for name, text in checked.items()),
        (say("e2e_rtf"), "", number(up.e2e_rtf, 2)),
        (say("turns"), "", say("turn_counts", speak=up.speak_turns, audio=up.audio_turns, matched=up.matched_turns)),
        (say("chunks"), "", line("chunk_line", 2, "s", least=up.chunk_min_s, p50=up.chunk_p50_s, most=up.chunk_max_s)),
    ]
    yield Heading(say("upstream"))
    yield Table((), rows)
    yield Line(say("verdict_line", verdict=say(up.verdict), code=up.exit_code), up.verdict)


def _speed(analysis: Analysis, say: Words) -> Iterator[Block]:
    pooled, shares = analysis.pooled, analysis.stage_rtf
    if pooled or analysis.compute_rtf:
        yield Heading(say("speed"))
    if analysis.compute_rtf:
        yield Line(say("compute_line", rtf=analysis.compute_rtf, speech_s=analysis.report.speech_s))
    if pooled:
        yield Line(say("pooled_line", rtf=pooled.rtf, scored=len(pooled.scored), count=len(pooled.frames)))
    if total := sum(shares.values()):
        rows = [(stage, number(share, 4), f"{share / total:.0%}") for stage, share in shares.items()]
        yield Table(say("share_columns").split("|"), rows, range(1, 3))


def _stages(analysis: Analysis, say: Words) -> Iterator[Block]:
    if not analysis.report.spans:
        return
    places, rows = analysis.report.part("stages"), []
    for name, stage in analysis.stages.items():
        times = [number(ms) for ms in (stage.compute_ms, stage.wait_ms, stage.blocked_ms)]
        place = [str(places.get(name, {}).get(key, "-")) for key in ("device", "threads", "queue")]
        rows.append([name, *times, number(stage.load, 2), *place])
    yield Heading(say("stages"))
    yield Table(say("stage_columns").split("|"), rows, range(1, 8))
    yield Line(say("load_meaning"), "note")


def _listener(analysis: Analysis, room: tuple[int, int], say: Words) -> Iterator[Block]:
    first, playback, turns = analysis.first_audio, analysis.playback, analysis.turns
    if not turns:
        return
    yield Heading(say("listener"))
    if first.turns:
        key = "heard_line_lite" if analysis.report.lite else "heard_line"
        yield Line(say(key, p50=number(first.p50_ms, 0, "ms"), p95=number(first.p95_ms, 0, "ms")))
    if playback:
        yield Line(say("gaps" if playback.gaps else "no_gaps", **playback._asdict()))
    (most_turns, length), rows = room, []
    for turn in turns[:most_turns]:
        text = turn.text.strip()[:length] + "..." * (len(turn.text.strip()) > length)
        frame = number(turn.frames[0].number if turn.frames else None)
        rows.append((frame, number(turn.seconds, 2), number(turn.first_audio_ms), number(turn.buffer_ms), text))
    yield Table(say("turn_columns").split("|"), rows, range(4))
    if len(turns) > most_turns:
        yield Line(say("more_turns", count=len(turns) - most_turns), "note")
