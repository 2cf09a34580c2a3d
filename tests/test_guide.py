"""The commands of the reproduce guide and of the Chinese README, as they are written, with a CPU for the card."""

import json
import re
import shlex
import subprocess
import sys
from urllib.request import urlopen

import pytest
from helpers import ROOT, loud, write_wav
from hubs import OPTIONAL, release
from media_files import Voice, write_recording

pytest_plugins = ["hubs"]

GUIDES = ("reproduce-guide.md", "README.zh-CN.md")
# These need a card, or change the shell. tests/test_setup.py runs the make targets on stand-ins.
NOT_RUN = ("source ", "npu-smi ", "make setup ", "make measure ")


def commands_in(guide):
    """Its command lines, with $RUN filled in and without their comments."""
    text = (ROOT / guide).read_text().partition("## 7. The judge")[0]  # that step needs the judge itself
    (flags,) = re.findall(r'^    RUN="(.*)"$', text, re.M)
    lines = re.findall(r"^    ((?:source|npu-smi|make|omni-pipeline|python) .*)$", text, re.M)
    return [shlex.join(shlex.split(line.replace("$RUN", flags), comments=True)) for line in lines]


@pytest.mark.parametrize("page", [*GUIDES, "docs/install.md"])
def test_every_link_leads_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)], name


@pytest.fixture
def workplace(tiny, hub, tmp_path, monkeypatch):
    """A folder like the checkout, and both hubs with the tiny bundle for the release."""
    contents = {str(path.relative_to(tiny.parent)): path.read_bytes() for path in tiny.parent.rglob("*.gguf")}
    tokenizer_config, voice, *voice_models = OPTIONAL
    contents |= {tokenizer_config: b'{"bad_token_ids": []}'}
    contents |= {voice: write_wav(tmp_path / "voice.wav", loud(2)).read_bytes()}
    contents |= dict.fromkeys(voice_models, b"no command of the guide makes a voice")
    hub.files = release("huggingface", contents) | release("modelscope", contents)

    (tmp_path / "tools").symlink_to(ROOT / "tools")
    (tmp_path / "configs").mkdir()
    config = (ROOT / "configs/910b.toml").read_text().replace('"npu:0"', '"cpu"')
    # Fixed shapes are the card's path, and give `verify` something to compare.
    (tmp_path / "configs/910b.toml").write_text(f"fixed_shapes = true\ncontext = 1024\nthreads = 1\n{config}")
    write_recording(tmp_path / "talk.mp4", [Voice(440, [(0, 3)])], video_s=8)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def serve_until_ready(words):
    """On a free port, since the guide's may be taken here."""
    command = [sys.executable, "-m", "omni_pipeline", *words, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stdout if line.startswith("ready: open"))
            with urlopen(ready.split()[2]) as page:
                assert b"<title>" in page.read()
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_guides_commands_lead_to_a_report_and_the_page(cli, hub, workplace):
    lines = dict.fromkeys(line for guide in GUIDES for line in commands_in(guide) if not line.startswith(NOT_RUN))
    for line in lines:
        program, *words = shlex.split(line)
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        elif words[0] == "download":  # the hubs' clients read their addresses as they are imported
            subprocess.run([sys.executable, "-m", "omni_pipeline", *words], env=hub.environment, check=True)
        elif words[0] == "serve":
            serve_until_ready(words)
        else:
            code, out, errors = cli(*words)
            assert code == 0, (line, out, errors)

    report = json.loads((workplace / "output/perf_report.json").read_text())["omni_pipeline"]
    assert report["status"] == "complete"
    assert report["facts"]["reference voice"].endswith("HT_ref_audio.wav")
    assert (workplace / "output/report.html").stat().st_size
    assert json.loads((workplace / "doctor-report.json").read_text())["findings"]
