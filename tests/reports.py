"""Made-up reports whose figures can be worked out by hand."""

import json


def peer_report(states, decision_ms=200, speech_ms=600):
    """llama.cpp-omni's format. A frame is `.` (listen), `S` (speak) or `i` (idle); each `S` gives 1 s of speech."""
    frames, chunks, turn = [], [], -1
    for index, state in enumerate(states):
        turn += state == "S" and states[index - 1 : index] != "S"
        text = f"word{index} " * (state == "S")
        frames.append(
            {"frame_id": index + 1, "ok": True, "is_speak": state != ".", "is_idle": state == "i", "text": text}
            | {"t_push_ms": 1000 * index, "t_done_ms": 1000 * index + decision_ms}
            | {"ms_total": decision_ms, "ms_decode": decision_ms, "speak_turn_id": turn if state == "S" else -1}
        )
        if state == "S":
            final = states[index + 1 : index + 2] != "S"
            chunks.append(
                {"t_complete_ms": 1000 * index + speech_ms, "duration_s": 1.0, "is_final": final, "audio_turn_id": turn}
            )
    meta = {"stream_interval_ms": 1000, "use_tts": True, "llm_path": "models/MiniCPM-o-4_5-F16.gguf", "media_type": 2}
    return {"meta": meta, "frames": frames, "audio_chunks": chunks}


def own_report(states="...SSSS..", **costs):
    """Ours. Each stage waits 1 ms in its queue, and then computes for its cost."""
    costs = {"apm": 50, "llm": 150, "tts": 200, "flow": 120, "vocoder": 80} | costs
    report = peer_report(states, costs["apm"] + costs["llm"] + 2, sum(costs.values()) + 5)
    spans, timing, chunks = [], [], iter(report["audio_chunks"])
    for frame, state in enumerate(states, 1):
        time = 1000 * (frame - 1)
        for stage in costs if state == "S" else ("apm", "llm"):
            spans.append([stage, "wait", frame, time, time + 1, ""])
            spans.append([stage, "compute", frame, time + 1, time := time + 1 + costs[stage], "end"])
        llm = {"llm_prefill_ms": 50, "cost_llm_ms": costs["llm"] - 50}
        timing.append({"event": "chunk", "cnt": frame, "apm_ms": costs["apm"], **llm})
        if state == "S":
            chunk = next(chunks)
            chunk |= {"src_cnt": frame, "rms": 0.1 + frame % 50 / 1000}
            wav = {"duration_ms": 1000, "token2wav_ms": costs["flow"] + costs["vocoder"], "is_final": chunk["is_final"]}
            wav |= {"n_samples": 24000, "sample_rate": 24000}
            timing.append({"event": "tts", "src_cnt": frame, "tts_ms": costs["tts"]})
            timing.append({"event": "t2w", "src_cnt": frame, **wav})
    own = {
        "version": 1,
        "engine": "minicpm-o-4.5",
        "status": "complete",
        "facts": {"backend": "builtin", "weights": "as given"},
        "stages": {name: {"queue": 16, "device": "cpu", "threads": 4, "cpus": None} for name in costs},
        "frame_samples": 16000,
        "frames_expected": len(states),
        "frames_pushed": len(states),
        "input": {"name": "talk.wav", "digest": "abc"},
        "settings": {"seed": 42, "numa_node": "auto", "stages": {name: {"cpus": None} for name in costs}},
        "host": {"cpus": 8, "processor": "test"},
        "versions": {"omni_pipeline": "0.1.0"},
    }
    return report | {"omni_pipeline": own, "stage_timing": timing, "spans": spans}


def changed(report, values):
    """Set fields by dotted path, such as `frames.3.ok`."""
    for path, value in values.items():
        *branches, leaf = (int(key) if key.isdigit() else key for key in path.split("."))
        node = report
        for key in branches:
            node = node[key]
        node[leaf] = value
    return report


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save(path, report):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report if isinstance(report, str) else json.dumps(report, indent=1, ensure_ascii=False), "utf-8")
    return path


def analyze(cli, folder, report, *flags):
    """The exit code, the text and the JSON."""
    result = folder / "result.json"
    code, text, errors = cli("analyze", save(folder / "report.json", report), "--json", result, *flags)
    assert not errors
    return code, text, json.loads(result.read_text())
