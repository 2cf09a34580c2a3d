import json
from contextlib import closing

import numpy as np
import pytest
from reports import analyze, own_report

from omni_pipeline import Speech
from omni_pipeline.recorder.ledger import Ledger
from omni_pipeline.recorder.spool import Spool, write_json
from omni_pipeline.recorder.trace import Trace
from omni_pipeline.runtime.timeline import Span


def shared_work(stage, label):
    """30 ms behind other conversations, then 10 of its own."""
    return [Span(stage, "batch", 1, 0, 30), Span(stage, "compute", 1, 30, 40, label)]


def test_the_ledger_counts_time_behind_other_conversations_as_waiting():
    ledger = Ledger()
    spans = shared_work("llm", "end") + [
        span for stage in ("tts", "flow", "vocoder") for span in shared_work(stage, "result")
    ]
    chunk, tts, dequeue = filter(None, map(ledger.span, spans))
    _, wav = ledger.speech(Speech(frame=1, samples=np.zeros(240, np.float32), rate=24000, turn=0, final=True), 0)
    assert (chunk["cost_llm_ms"], tts["tts_ms"], wav["token2wav_ms"], ledger.compute_ms) == (10, 10, 20, 40)
    assert wav["t2w_queue_wait_ms"] == dequeue["oldest_wait_ms"] == 60


def test_the_trace_does_not_draw_it_as_the_stages_work(tmp_path):
    with closing(Spool(tmp_path)) as events:
        trace = Trace(["llm"], events)
        for span in shared_work("llm", "end"):
            trace.add(span)
        write_json(tmp_path / "trace.json", {"traceEvents": events})
    drawn = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["name"], event["dur"]) for event in drawn if event["ph"] == "X"] == [
        ("batch", 30000),
        ("llm", 10000),
    ]


def test_the_analyser_counts_it_as_waiting(cli, tmp_path):
    report = own_report()
    report["spans"].append(["tts", "batch", 7, 6500, 6530, ""])
    tts = analyze(cli, tmp_path, report, "--html", tmp_path / "page.html")[2]["stages"]["tts"]
    assert (tts["compute_ms"], tts["wait_ms"]) == (800, 34)
    assert "#7 other conversations 30.0 ms" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("slow", ["flow", "vocoder"])
def test_a_wait_or_a_backlog_in_either_queue_of_token2wav_is_reported_once_a_frame(slow):
    def window(frame, wait_ms=0, behind=0):
        for stage in ("flow", "vocoder"):
            yield Span(stage, "wait", frame, 0, wait_ms if stage == slow else 1, count=behind if stage == slow else 0)
            yield Span(stage, "compute", frame, 0, 10, "result")

    spans = [*window(1, 3300), *window(2, 4, behind=1), *window(3), *window(3, 500)]
    records = filter(None, map(Ledger().span, spans))
    assert [(each["src_cnt"], each["oldest_wait_ms"], each["cross_src_backlog"]) for each in records] == [
        (1, 3301, False),
        (2, 5, True),
        (3, 1, False),
    ]
