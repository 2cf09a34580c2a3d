"""`tensor_parallel`: real ranks in processes of their own, and where they would be placed on larger hosts."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers import REPLY, converse, quiet, text_of
from test_torch_decoder import error, script

from omni_pipeline import ContextError, Frame, OmniError, Settings, open_engine
from omni_pipeline.backends.torch import TorchBackend
from omni_pipeline.backends.torch.parallel.placing import place_ranks
from omni_pipeline.backends.torch.parallel.sums import SharedSum
from omni_pipeline.backends.torch.share import Share
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime.placement import Placement, allowed_cpus, format_cpus
from omni_pipeline.weights.gguf_file import GgufFile

two_cpus = pytest.mark.skipif(len(allowed_cpus()) < 2, reason="needs two CPUs")
ORPHANING = """
import sys
from omni_pipeline import Settings, open_engine
engine = open_engine(Settings(model=sys.argv[1], backend="torch", tensor_parallel=2, speech=False, vision=False))
print(flush=True)
input()
"""


def decoder_with(file, **settings):
    return TorchBackend(Settings(context=64, micro_batch=16, conversations=3, **settings)).llm(file, Placement())[0]


def ranks_of(process):
    return [child for child in process.children() if any("parallel.rank" in word for word in child.cmdline())]


def batch(decoder):
    decoder.clear(0)
    outputs = []
    for lengths in ((9, 20, 7), (1, 1, 1), (3, 1, 2)):
        outputs += decoder.step([Feed(seat, range(count)) for seat, count in enumerate(lengths)])
    assert [decoder.takes_guess(after) for after in (2, 16)] == [True, False]
    (guessed,) = decoder.step([Feed(0, [4, 5, 6], guessed=True)])
    return [*(each.logits for each in outputs), guessed.logits, guessed.logits_before_guess]


@pytest.mark.slow
@two_cpus
@pytest.mark.parametrize("fixed_shapes", [False, True], ids=["shared memory", "gloo"])
def test_two_ranks_equal_one_and_a_killed_one_is_named(tiny, fixed_shapes):
    one, two = (decoder_with(GgufFile(tiny), tensor_parallel=ranks, fixed_shapes=fixed_shapes) for ranks in (1, 2))
    try:
        first, second = ranks_of(psutil.Process())
        assert not set(first.cpu_affinity()) & set(second.cpu_affinity())
        addresses = {each.laddr.ip for rank in (first, second) for each in rank.net_connections()}
        assert addresses == ({"127.0.0.1"} if fixed_shapes else set())
        assert error(script(two), script(one)) < 1e-5
        with pytest.raises(ContextError, match="needs 65"):
            two.step([Feed(0, [1])])
        assert error(batch(two), batch(one)) < 1e-5

        second.suspend()  # so that the first is waiting in a sum when it dies
        threading.Timer(0.5, second.kill).start()
        for _ in range(2):
            with pytest.raises(OmniError, match=rf"rank 1 of the LLM .* process {second.pid}\) was killed"):
                two.step([Feed(0, [1])])
        assert not first.is_running()
    finally:
        two.close()


@pytest.mark.slow
@two_cpus
def test_a_conversation_runs_on_two_ranks_and_ends_with_an_error_when_one_dies(tiny):
    settings = Settings(model=tiny, backend="torch", tensor_parallel=2, speech=False, vision=False, context=512)
    with open_engine(settings) as engine:
        assert text_of(converse(engine, quiet(7))) == REPLY
        with engine.start() as conversation, pytest.raises(OmniError, match=r"llm stage failed.*rank 0 .*Terminated"):
            ranks_of(psutil.Process())[0].terminate()
            conversation.push(Frame(quiet(1)))
            list(conversation.events())
    assert not ranks_of(psutil.Process())


@pytest.mark.slow
@two_cpus
def test_ranks_do_not_outlive_an_engine_that_is_killed(tiny):
    with subprocess.Popen([sys.executable, "-c", ORPHANING, tiny], stdin=-1, stdout=-1) as engine:
        engine.stdout.readline()
        assert len(ranks_of(psutil.Process(engine.pid))) == 2
        engine.send_signal(signal.SIGKILL)
        assert engine.stdout.read() == b""  # it ends when the ranks, which share it, have gone


@pytest.mark.slow
@two_cpus
def test_a_rank_that_cannot_load_says_why(tiny, tmp_path):
    link = tmp_path / "llm.gguf"
    link.symlink_to(tiny)
    file = GgufFile(link)
    link.unlink()
    with pytest.raises(OmniError, match=r"rank \d of the LLM .* failed: .*llm.gguf: No such file"):
        decoder_with(file, tensor_parallel=2)
    assert not ranks_of(psutil.Process())


def test_every_rank_gets_every_sum_whole():
    memory = os.memfd_create("test")
    sums = [SharedSum(memory, rank, 3, most_values=500) for rank in range(3)]
    os.close(memory)

    def totals(rank):
        return [sums[rank](torch.full((n, 5), n * 10.0**rank)).unique().tolist() for n in range(1, 101)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(totals, range(3))) == [[[111.0 * n] for n in range(1, 101)]] * 3


def test_shares_cover_everything_once_even_if_unequal():
    assert [Share(rank, 2).of(3 * 64, 64) for rank in range(2)] == [range(64), range(64, 192)]
    assert [Share(rank, 3).of(100, 32) for rank in range(3)] == [range(32), range(32, 64), range(64, 100)]


@pytest.mark.parametrize(
    ("settings", "stage", "wanted"),
    [
        ({"tensor_parallel": 2}, range(8), [("0-7", 0, 8), ("16-23", 2, 8)]),
        ({"tensor_parallel": 8, "threads": 3}, range(8), [(f"{4 * n}-{4 * n + 3}", n // 2, 3) for n in range(8)]),
        ({"tensor_parallel": 2, "numa_node": 1}, range(8, 16), [("8-11", 1, 4), ("12-15", 1, 4)]),
        ({"tensor_parallel": 2, "numa_node": "off"}, (), [("0-15", None, 16), ("16-31", None, 16)]),
    ],
)
def test_ranks_are_spread_over_the_nodes(tmp_path, monkeypatch, settings, stage, wanted):
    for node in range(4):
        (tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (tmp_path / f"devices/system/node/node{node}/cpulist").write_text(f"{8 * node}-{8 * node + 7}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    placements = place_ranks(Settings(**settings), Placement(cpus=frozenset(stage) or None), tmp_path)
    assert [(format_cpus(each.cpus), each.node, each.threads) for each in placements] == wanted


def test_it_is_refused_where_it_cannot_work(tiny, refused):
    assert "tensor_parallel needs --backend torch" in refused("duplex", "-m", tiny, "--tensor-parallel", 2)
    with pytest.raises(OmniError, match="only the CPUs 0"):
        place_ranks(Settings(tensor_parallel=2).changed({"stages.llm.cpus": "0"}), Placement(cpus=frozenset({0})))
