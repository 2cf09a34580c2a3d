import filecmp

import pytest

from omni_pipeline.conformance.seeded import SIZES, bundle_files
from omni_pipeline.minicpm.bundle import LLM_FILE


def test_the_full_size_has_the_official_llms_parameters():
    llm = dict(bundle_files(SIZES["full"], seed=1))[LLM_FILE]
    assert sum(tensor.nbytes for tensor in llm.tensors.values()) / 2 == pytest.approx(8.19e9, rel=0.002)


def test_the_seed_decides_the_weights_and_a_seeded_bundle_may_be_replaced(cli, tiny, tmp_path):
    for seed, same in ((2, False), (1, True)):
        assert cli("synth", tmp_path, "--size", "tiny", "--seed", seed)[0] == 0
        filecmp.clear_cache()
        assert filecmp.cmp(tmp_path / LLM_FILE, tiny, shallow=False) == same


def test_weights_that_synth_did_not_write_are_never_replaced(refused, tmp_path):
    name, file = next(bundle_files(SIZES["tiny"], seed=1))
    file.write(tmp_path / name, seed=1)
    assert "not written by synth" in refused("synth", tmp_path, "--size", "tiny")
    assert [path.name for path in tmp_path.iterdir()] == [name]
