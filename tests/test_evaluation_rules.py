"""The rules of the accuracy suites, without an engine: reading, choosing, scoring and comparing."""

import json
from fractions import Fraction

import numpy as np
import pytest
from made_up_sets import write_daily_omni, write_table, write_video, write_video_mme

from omni_pipeline import OmniError
from omni_pipeline.evaluation import data_sets, frames
from omni_pipeline.evaluation.comparison import compare
from omni_pipeline.evaluation.items import Damaged, Item, Sentence, stratified
from omni_pipeline.evaluation.results import Results
from omni_pipeline.evaluation.suites import DAILY_OMNI, SEED_TTS, VIDEO_MME
from omni_pipeline.evaluation.summary import summarise
from omni_pipeline.evaluation.wer import word_error_rate


@pytest.fixture(scope="module")
def cases(shared):
    return json.loads((shared / "conformance/accuracy-cases.json").read_bytes())


def numbered(count, together=1):
    return [Item(id=str(number), group=str(number // together)) for number in range(count)]


def test_letters_are_the_official_ones(cases):
    for case in cases["answers"]:
        found = VIDEO_MME.letter(case["response"]), DAILY_OMNI.letter(case["response"])
        assert found == (case["videomme"], case["daily_omni"]), case["why"]


def test_error_rates_and_their_mean_are_the_official_ones(cases):
    rates = [word_error_rate(case["reference"], case["transcript"], case["language"]) for case in cases["wer"]]
    assert rates == pytest.approx([case["wer"] for case in cases["wer"]])
    totals = cases["wer_totals"]
    items = [
        Sentence(id=str(n), group="", text=cases["wer"][n]["reference"], clip=None) for n in totals["indices_into_wer"]
    ]
    summary = summarise(SEED_TTS, items, [{"wer": rates[int(item.id)], "text": item.text} for item in items], [])
    assert summary["scores"]["WER"]["value"] == pytest.approx(totals["WER"])
    assert summary["wer_by_words"] == pytest.approx(totals["WER_NORMALIZED"])
    assert summary["wer_up_to_50"] == totals["WER_BELOW50"]


def test_frames_are_the_official_ones(cases):
    for case in cases["frames"]:
        mme, daily = (suite.choose(case["total_frames"], case["fps"]) for suite in (VIDEO_MME, DAILY_OMNI))
        found = {
            "videomme": [shot.number for shot in mme],
            "daily_omni": [shot.number for shot in daily],
            "daily_omni_seconds": [shot.second for shot in daily],
        }
        for name, values in found.items():
            assert {"count": len(values), "first": values[:3], "last": values[-1]} == case[name]


@pytest.mark.parametrize("key_every", ["4", "250"])
def test_a_frame_is_found_by_its_number_however_the_video_is_coded(tmp_path, key_every):
    pictures = [np.full((16, 16, 3), 4 * number, np.uint8) for number in range(60)]
    options = {"g": key_every, "qp": "1", "x264-params": "b-adapt=0:bframes=2:scenecut=0"}
    path = write_video(tmp_path / "v.mp4", pictures, Fraction(30000, 1001), options)
    wanted = [0, 1, 1, 7, 8, 34, 59]
    told = []
    _, found = frames.read_shots(path, lambda *video: (told.extend(video), [frames.Shot(n, 0) for n in wanted])[1])
    assert told == [60, pytest.approx(29.97, abs=0.01)]
    assert [round(picture.mean() / 4) for picture in found] == wanted
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(OmniError, match="cut short"):
        frames.read_shots(path, frames.video_mme_shots)


def test_the_subset_takes_whole_videos_from_the_middles_of_the_strata():
    items = [Item(id=f"{n}-{q}", group=str(n), stratum=(str(n // 10),)) for n in range(900) for q in range(3)]
    assert [item.id for item in stratified(items, 0.1)] == [f"{n}-{q}" for n in range(5, 900, 10) for q in range(3)]
    quarter = [int(item.group) for item in stratified(items, 0.25)][::3]
    assert (len(quarter), quarter[:3], quarter[-2:]) == (225, [1, 5, 8], [892, 897])
    assert stratified(items, 1) == items
    assert len(stratified(items, 1e-6)) == 3


def test_a_damaged_row_is_named_and_the_others_are_read(tmp_path):
    rows = write_video_mme(tmp_path, 2)
    write_table(tmp_path, [rows[0], rows[1] | {"options": None}, rows[2] | {"answer": "E"}, rows[0]])
    first, *damaged = data_sets.read_video_mme(tmp_path)
    assert (first.id, first.video) == ("v0-1", tmp_path / "data/v0-file.mp4")
    assert [(item.group, item.problem.split(" should")[0]) for item in damaged] == [
        ("row 2", "its options"),
        ("row 3", "its answer"),
        ("row 4", "an earlier row has its id, v0-1"),
    ]


def test_daily_omni_reads_alike_as_published_and_as_converted(tmp_path):
    rows = write_daily_omni(tmp_path, 1)
    names = {"question": "Question", "choices": "Choice", "gt_answer": "Answer", "qa_type": "Type"}
    published = [{names.get(name, name): value for name, value in row.items() if "Path" not in name} for row in rows]
    (tmp_path / "qa.json").write_text(json.dumps(published), "utf-8-sig")
    assert data_sets.read_daily_omni(tmp_path / "qa.json") == data_sets.read_daily_omni(tmp_path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_every_form_of_a_seed_tts_line(tmp_path, encoding, newline):
    lines = ["a|said|p.wav|你好", "", "b|said|p.wav|two|b.wav", "c.wav|three|q.wav", "d|four", "../e|five", "f", "g|…"]
    (tmp_path / "meta.lst").write_text("\n".join(lines), encoding, newline=newline)
    items = data_sets.read_seed_tts(tmp_path)
    assert [(item.id, item.text, item.clip and item.clip.name) for item in items[:4]] == [
        ("a", "你好", "p.wav"),
        ("b", "two", "p.wav"),
        ("c", "three", "q.wav"),
        ("d", "four", None),
    ]
    assert [item.id for item in items if isinstance(item, Damaged)] == [f"meta.lst, line {n}" for n in (6, 7, 8)]


@pytest.mark.parametrize(
    ("items", "right", "last", "caveats", "verdict"),
    [
        (2700, 1809, {}, [], "passed"),
        (2700, 1808, {}, [], "failed"),
        (2700, 1808, {"fault": "engine", "error": "NaN"}, [], "failed"),
        (2700, 2600, {"fault": "data", "error": "missing"}, [], "not judged"),
        (2700, 2600, None, [], "not judged"),
        (2700, 2600, {}, ["the weights are seeded"], "not judged"),
        (270, 269, {}, [], "not judged"),
    ],
)
def test_only_a_whole_run_on_the_real_thing_meets_a_gate(items, right, last, caveats, verdict):
    rows = [{"id": str(number), "letter": "A", "correct": number < right} for number in range(items)]
    rows[-1] = None if last is None else rows[-1] | last
    assert summarise(VIDEO_MME, numbered(items), rows, caveats)["scores"]["accuracy"]["gate"]["verdict"] == verdict


def test_both_accuracies_and_the_margin():
    rows = [{"id": str(n), "letter": "A" if n < 2600 else "", "correct": n < 1863} for n in range(2700)]
    summary = summarise(VIDEO_MME, numbered(2700), rows, [])
    score = summary["scores"]["accuracy"]
    assert (score["value"], score["margin"]) == pytest.approx((69.0, 1.96 * 0.89), abs=0.01)
    assert summary["accuracy_of_answered"]["value"] == pytest.approx(100 * 1863 / 2600)
    assert summary["unanswered"] == [str(number) for number in range(2600, 2700)]


def test_a_lower_error_rate_passes_and_a_similarity_that_nobody_measured_does_not():
    scores = summarise(SEED_TTS, numbered(2020), [{"wer": 0.015, "text": "好"}] * 2020, [])["scores"]
    assert [score["gate"]["verdict"] for score in scores.values()] == ["passed", "not judged"]


@pytest.mark.parametrize(
    ("lost", "won", "together", "verdict", "p"),
    [
        (12, 2, 1, "worse", 0.013),  # McNemar's exact test gives the same
        (2, 12, 1, "better", 0.013),
        (8, 5, 1, "no difference shown", 0.581),
        (12, 0, 3, "no difference shown", 0.125),  # only four videos changed
        (0, 0, 1, "no difference shown", 1),
        (20, 0, 20, "too few items", 1),
    ],
)
def test_a_difference_is_told_from_chance(tmp_path, lost, won, together, verdict, p):
    items = numbered(60, together)
    runs = []
    for name, wrong in (("earlier", range(30, 30 + won)), ("now", range(lost))):
        (tmp_path / name).mkdir()
        runs.append(Results(tmp_path / name))
        runs[-1].begin({"suite": "video-mme", "settings": {"backend": name, "threads": len(name)}}, items)
        for item in items:
            runs[-1].add(item.row(correct=int(item.id) not in wrong))
    found = compare(VIDEO_MME, items, *runs)
    accuracy = found["measures"]["accuracy"]
    assert (accuracy["verdict"], accuracy["worse"], accuracy["better"]) == (verdict, lost, won)
    assert (accuracy["p"], accuracy["difference"]) == pytest.approx((p, (won - lost) / 0.6), abs=0.01)
    assert found["changed"] == ["backend earlier -> now"]
