import shutil
from string import Formatter

import pytest
from helpers import unavailable
from playwright.sync_api import sync_playwright
from reports import analyze, changed, own_report, save

from omni_pipeline.perf.occupancy import depths, stays
from omni_pipeline.perf.reading import read_report
from omni_pipeline.perf.show.wording import LANGUAGES

MARKUP = "</title></svg><script>document.title='run'</script><img src=a.png>|[x](y)\x1b[2J"


def marked_up():
    places = ("frames.3.text", "meta.llm_path", "omni_pipeline.input.name", "omni_pipeline.error")
    return changed(own_report(), dict.fromkeys(places, MARKUP) | {"omni_pipeline.status": "failed"})


@pytest.mark.slow
def test_in_a_browser_the_page_draws_the_run_fetches_nothing_and_shows_text_as_text(cli, tmp_path):
    chromium = shutil.which("chromium") or unavailable("needs chromium")
    analyze(cli, tmp_path, marked_up(), "--html", tmp_path / "page.html")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert requests == [page.url]
        assert page.locator("script, img").count() == 0
        assert "<script>document.title='run'</script>" in page.locator("table").last.inner_text()
        shares, timeline, queues = page.locator("svg").all()
        assert timeline.locator(".tts").count() == queues.locator(".tts").count() == 4
        lane, last, line = (shares.locator(f".{name}").first.bounding_box() for name in ("lane", "token2wav", "limit"))
        reach = (last["x"] + last["width"] - lane["x"]) / (line["x"] + line["width"] / 2 - lane["x"])
        assert round(reach, 2) == 0.6  # the pooled RTF, as a part of the way to the real-time line
        keys = timeline.locator("rect[width='10.0'][height='10.0']").all()
        assert len({key.evaluate("key => getComputedStyle(key).fill") for key in keys}) == len(keys) == 7


def test_model_text_is_no_markup_in_a_terminal_or_in_markdown(cli, tmp_path):
    _, text, _ = analyze(cli, tmp_path, marked_up(), "--md", tmp_path / "report.md")
    assert "\x1b" not in text
    markdown = (tmp_path / "report.md").read_text()
    assert "<" not in markdown
    assert r"\|\[x\](y)" in markdown


def test_a_long_runs_page_stays_small_and_shows_its_slowest_moment(cli, tmp_path):
    report = changed(own_report("..SSS" * 600), {"frames.2000.ms_total": 900})
    analyze(cli, tmp_path, report, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert len(page) < 300_000
    assert "#2001 listen" in page
    assert "#1 listen" not in page


def test_an_item_counts_in_its_queue_until_its_stage_has_finished_with_it(tmp_path):
    spans = [
        ["tts", "wait", 1, 0, 1, ""],
        ["tts", "compute", 1, 1, 25, "end"],
        ["tts", "wait", 2, 12, 25, ""],
        ["tts", "compute", 2, 25, 45, "end"],
        ["tts", "compute", 2, 65, 66, "flushed"],
    ]
    report = read_report(save(tmp_path / "report.json", changed(own_report(), {"spans": spans})))
    assert depths(stays(report)["tts"], end_ms=70, columns=7) == [1, 2, 2, 1, 1, 0, 0]


def test_chinese_says_all_that_english_does(cli, tmp_path):
    english, chinese = (
        {
            key: ({field[1:3] for field in Formatter().parse(text) if field[1]}, text.count("|"))
            for key, text in words.items()
        }
        for words in LANGUAGES.values()
    )
    assert english == chinese
    assert analyze(cli, tmp_path, own_report())[1].isascii()
    assert "跟得上" in analyze(cli, tmp_path, own_report(), "--lang", "zh")[1]
