"""The real pipecat and LiveKit packages, each in an environment of its own, against `lite` on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, unavailable

PACKAGES = {
    "pipecat": ["pipecat-ai==1.15.0"],
    "livekit": ["livekit-agents==1.8.9", "livekit-plugins-openai==1.8.9"],
}
QUESTIONS = {
    "france": "What is the capital of France?",
    "italy": "What is the capital of Italy?",
    "story": "Tell me a very long story about a dragon.",
    "weather": "What is the weather in London?",
}

pytestmark = pytest.mark.slow


def python_with(name):
    """The environment lies inside ours, and is kept for the next run."""
    folder = Path(sys.prefix) / "clients" / name
    python = folder / "bin/python"
    uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    done = subprocess.run([*uv, "pip", "install", "--python", python, *PACKAGES[name]], capture_output=True, text=True)
    if done.returncode:
        unavailable(f"needs {name}: {done.stderr}")
    return python


@pytest.mark.parametrize("name", PACKAGES)
def test_a_greeting_a_turn_a_barge_in_push_to_talk_a_tool_and_duplex(name, lite_server, tmp_path):
    for file, text in QUESTIONS.items():
        speech = lite_server.http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm"})
        (tmp_path / file).write_bytes(speech.content)
    done = subprocess.run(
        [python_with(name), ROOT / f"tests/clients/with_{name}.py", lite_server.url, tmp_path],
        env={"HOME": str(tmp_path), "OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1", "LOGURU_LEVEL": "WARNING"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    log = json.loads(done.stdout)
    assert [error for step in log.values() for error in step["errors"]] == []
    assert log["greeting"]["said"][0]
    for step in ("turn", "push-to-talk", "duplex"):
        assert "Paris" in log[step]["said"][-1]
    assert "capital of France" in log["turn"]["heard"][0]
    assert (log["barge-in"]["cuts"], "Rome" in log["barge-in"]["said"][-1]) == (1, True)
    assert log["tool"]["called"] == [{"city": "London"}]
    assert "snow" in log["tool"]["said"][-1]
