"""The three data sets, read in their published layouts. A row that cannot be used becomes a `Damaged` item."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from omni_pipeline import OmniError
from omni_pipeline.evaluation.items import Damaged, Item, Question, Sentence
from omni_pipeline.evaluation.prompts import LETTERS, daily_omni_prompt, video_mme_prompt

_PARQUET = "test-00000-of-00001.parquet"
# Daily-Omni is published as qa.json, with these names. The harness converts that to daily_omni.jsonl.
_PUBLISHED_NAMES = {"Question": "question", "Choice": "choices", "Answer": "gt_answer", "Type": "qa_type"}
_DAILY_CATEGORIES = ("qa_type", "content_parent_category", "video_category", "video_duration")

Record = TypeVar("Record")


def read_video_mme(data: Path) -> list[Item]:
    import pyarrow
    import pyarrow.parquet

    path = _find(data, _PARQUET, f"videomme/{_PARQUET}")
    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise OmniError(f"{path}: not a whole Parquet file ({str(error)[-100:]}); download it again") from None
    videos = path.parent / "data"
    if not videos.is_dir() and path.parent.name == "videomme":
        videos = path.parent.parent / "data"

    def question(record: Mapping[str, Any]) -> Item:
        stratum = tuple(_text(record, name) for name in ("duration", "domain", "sub_category"))
        return Question(
            id=_text(record, "question_id"),
            group=_text(record, "video_id"),
            stratum=stratum,
            categories=_categories(record, ("duration", "domain", "task_type")),
            video=videos / f"{_text(record, 'videoID')}.mp4",
            sound=None,
            prompt=video_mme_prompt(_text(record, "question"), _options(record, "options")),
            answer=_letter(record, "answer"),
        )

    return _items(path, ((f"row {number}", record) for number, record in enumerate(records, 1)), question)


def read_daily_omni(data: Path) -> list[Item]:
    path = _find(data, "daily_omni.jsonl", "qa.json")
    asked = Counter[str]()

    def question(published: object) -> Item:
        if not isinstance(published, dict):
            raise ValueError("not a JSON object")
        record = {_PUBLISHED_NAMES.get(name, str(name)): value for name, value in published.items()}
        video = _text(record, "video_id")
        asked[video] += 1
        paths = {"VideoPath": f"Videos/{video}/{video}_video.mp4", "WavPath": f"Videos/{video}/{video}_audio.wav"}
        categories = _categories(record, _DAILY_CATEGORIES)
        return Question(
            id=f"{video}-{asked[video]}",
            group=video,
            stratum=(categories.get("video_duration", ""), categories.get("content_parent_category", "")),
            categories=categories,
            video=path.parent / _text(paths | record, "VideoPath"),
            sound=path.parent / _text(paths | record, "WavPath"),
            prompt=daily_omni_prompt(_text(record, "question"), _options(record, "choices")),
            answer=_letter(record, "gt_answer"),
        )

    if path.suffix.lower() != ".json":
        return _items(path, _lines(path), lambda line: question(json.loads(_whole(line))))
    try:
        records = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OmniError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(records, list):
        raise OmniError(f"{path}: should hold a list of questions")
    return _items(path, ((f"row {number}", record) for number, record in enumerate(records, 1)), question)


def read_seed_tts(data: Path) -> list[Item]:
    path = _find(data, "meta.lst", "zh/meta.lst")

    def sentence(line: str) -> Item:
        match [part.strip() for part in _whole(line).split("|")]:
            case [name, text]:
                clip = ""
            case [name, text, clip]:
                name = name.removesuffix(".wav")
            case [name, _, clip, text] | [name, _, clip, text, _]:
                pass
            case fields:
                raise ValueError(f"it has {len(fields)} fields, not 2 to 5 separated by |")
        if not name or re.search("[/\0\t]", name):
            raise ValueError(f"its name, {name!r}, cannot be a file's")
        if not any(character.isalnum() for character in text):
            raise ValueError("it has no text to say")
        return Sentence(id=name, group=clip or name, text=text, clip=path.parent / clip if clip else None)

    return _items(path, _lines(path), sentence)


def _find(data: Path, *names: str) -> Path:
    if data.is_file():
        return data
    if not data.is_dir():
        raise OmniError(f"{data}: no such file or folder")
    for name in names:
        if (data / name).is_file():
            return data / name
    raise OmniError(f"{data} has no {' or '.join(names)}")


def _items(path: Path, records: Iterable[tuple[str, Record]], parse: Callable[[Record], Item]) -> list[Item]:
    """Each record comes with its place in the file, which names it if it is damaged."""
    items: dict[str, Item] = {}
    for place, record in records:
        try:
            item = parse(record)
            if item.id in items:
                raise ValueError(f"an earlier row has its id, {item.id}")
        except (ValueError, RecursionError) as error:
            problem = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            item = Damaged(id=f"{path.name}, {place}", group=place, problem=problem)
        items[item.id] = item
    found = list(items.values())
    damaged = [item for item in found if isinstance(item, Damaged)]
    if not found:
        raise OmniError(f"{path}: it has no rows")
    if len(damaged) == len(found):
        raise OmniError(f"{path}: no row can be used, so is it this data set? {damaged[0].group}: {damaged[0].problem}")
    return found


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", "replace")
    for number, line in enumerate(re.split("\r\n|\r|\n", text), 1):
        if line.strip():
            yield f"line {number}", line


def _whole(line: str) -> str:
    if "\ufffd" in line:
        raise ValueError("not UTF-8 text")
    return line


def _text(record: Mapping[str, Any], name: str) -> str:
    value = record.get(name)
    if type(value) not in (str, int) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"its {name} is missing, or is not text")
    return str(value)


def _options(record: Mapping[str, Any], name: str) -> list[str]:
    options = record.get(name)
    if not isinstance(options, list) or not all(isinstance(option, str) for option in options) or len(options) < 2:
        raise ValueError(f"its {name} should be a list of two texts or more")
    return options


def _letter(record: Mapping[str, Any], name: str) -> str:
    letter = _text(record, name).strip().upper()
    if letter not in LETTERS:
        raise ValueError(f"its {name} should be a letter from A to D, not {record[name]!r}")
    return letter


def _categories(record: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    return {name: str(record[name]) for name in names if record.get(name)}
