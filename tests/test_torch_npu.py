"""The torch backend on a stand-in for torch_npu, in a process that cannot import llama.cpp."""

import json
import os
import subprocess
import sys

import pytest
import soundfile
from helpers import REPLY, ROOT, loud, quiet, write_wav

pytestmark = pytest.mark.slow
START = "import sys; sys.modules['llama_cpp'] = None; from omni_pipeline.commands import main; sys.exit(main())"
BREAKS = {
    "16-bit": "attend(x.float(), x.float(), x.float())",
    "a mask is boolean": "attend(x, x, x, x[0, 0].float())",
    "a row for each query": "attend(x, x, x, x[0, 0, :1] > 0)",
    "mixed types": "torch.nn.functional.linear(x, x[0, 0].float())",
    "float64": "x.double()",
    "axis 0": "x.index_copy_(2, torch.arange(4), x + 1)",
    "a read on the host": "x.cpu()",
    "_local_scalar_dense": "bool(x.sum())",
    "boolean indexing": "x[x > 0]",
    "a copy from the host": "torch.ones(1).to('npu:0')",
}
BREAK_EACH = """
import sys, torch, torch_npu
from torch.nn.functional import scaled_dot_product_attention as attend
torch.npu.set_device(0)
x = torch.ones(1, 1, 4, 4, dtype=torch.float16, device="npu:0")
for statement in sys.argv[1:]:
    try:
        with torch.npu.graph(torch.npu.NPUGraph(), object(), "thread_local"):
            exec(statement)
        print("taken")
    except RuntimeError as error:
        print(error)
"""
TWO_CARDS = """
import sys, numpy as np
from omni_pipeline import Settings
from omni_pipeline.backends.torch import TorchBackend
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.recipes import find_model

def logits(**chosen):
    chosen |= {"backend": "torch", "context": 32, "micro_batch": 8, "llm_quant": "int4", "precision": "bfloat16"}
    model = find_model(Settings(model=sys.argv[1], **chosen))
    decoder, _ = TorchBackend(model.settings).llm(model.bundle.llm, model.placements["llm"])
    found = [decoder.step([Feed(0, range(count))])[0].logits for count in (11, 1)]
    decoder.close()
    return np.array(found)

got, wanted = logits(device="npu:1", tensor_parallel=2), logits(device="cpu")
print(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
"""


def on_stand_in(program, *words, **variables):
    variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/npu"), *sys.path])}
    variables |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", program, *map(str, words)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_stand_in_refuses_what_the_vendor_does():
    lines = on_stand_in(BREAK_EACH, *BREAKS.values(), "attend(x, x, x, x[0, 0] > 0)").stdout.splitlines()
    for cause, line in zip([*BREAKS, "taken"], lines, strict=True):
        assert cause in line


def test_two_cards_answer_from_int4_weights_captured(tiny):
    done = on_stand_in(TWO_CARDS, tiny, ASCEND_RT_VISIBLE_DEVICES="2,5,7")
    *ranks, error = done.stdout.splitlines()
    assert sorted(ranks) == ["a rank on NPU 5", "a rank on NPU 7"]
    assert float(error) < 0.02  # the rounding of bfloat16; the codes are the same
    assert "eagerly" not in done.stderr


def test_a_whole_conversation_runs_captured(tiny, tmp_path):
    recording = write_wav(tmp_path / "in.wav", loud(1), quiet(4))
    words = ["duplex", "-m", tiny, "--config", ROOT / "configs/910b-torch.toml", "-c", 512, "-t", 1, "-o", tmp_path]
    words += ["--input", recording, "--image", ROOT / "docs/page.png", "--stream-interval", 0]
    done = on_stand_in(START, *words, "--set", "force_listen_count=0", NPU_RECORD=str(tmp_path / "record.json"))
    assert "eagerly" not in done.stderr
    assert (tmp_path / "transcript.txt").read_text().splitlines() == [f"assistant: {REPLY}"]
    assert len(soundfile.read(tmp_path / "reply.wav")[0]) == 960 * 103
    record = json.loads((tmp_path / "record.json").read_text())
    for stage in ("vpm", "apm", "llm", "tts", "flow", "vocoder"):
        assert record[f"replays on omni-{stage}"] >= 3
        assert record[f"pools on omni-{stage}"] == 1
    assert not [name for name in record if name.startswith("waits for an upload")]
    # Only the flow's conformer has scores to add, for its relative positions.
    assert [name for name in record if name.startswith("unfused")] == ["unfused attention on omni-flow"]
    assert not record.get("eager products on omni-llm")
    assert not record.get("eager products on omni-tts")
