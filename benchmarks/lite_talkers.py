"""`lite`'s two language models on the same spoken conversations, with no picture. Each last answer is scored."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Sequence

from lite import speaker

from omni_pipeline import Settings, Text
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.builtin.layers import bind
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.lite.llm_file import loadable_llm
from omni_pipeline.lite.llm_stages import SYSTEM_PROMPT, SmolModel
from omni_pipeline.lite.models import find_models
from omni_pipeline.lite.tool_results import SmolLayout
from omni_pipeline.lite.vlm_layout import VlmLayout
from omni_pipeline.lite.whisper import Transcriber
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import Entry
from omni_pipeline.runtime.batch import Call, answer_calls
from omni_pipeline.runtime.placement import Placement

FRANCE = "What is the capital of France?"
# What is tested, the system prompt, the user's turns, and what the last answer must hold. Model-written.
CASES: list[tuple[str, str | None, list[str], str]] = [
    ("facts", None, [FRANCE], "Paris"),
    ("facts", None, ["Who wrote Romeo and Juliet?"], "Shakespeare"),
    ("facts", None, ["What is seven plus five?"], "12|twelve"),
    ("facts", None, ["Why is the sky blue?"], "scatter"),
    ("facts", None, ["Which is the largest planet?"], "Jupiter"),
    ("facts", None, ["How many days are there in a week?"], "7|seven"),
    ("memory", None, ["My dog is called Max.", "What is my dog called?"], "Max"),
    ("memory", None, ["What is the capital of Italy?", "And what about Spain?"], "Madrid"),
    ("memory", None, ["I live in London.", "Which country do I live in?"], "England|United Kingdom|UK"),
    ("prompt", "You are a pirate. Begin every answer with 'Arr'.", [FRANCE], "^Arr"),
    ("prompt", "Your name is Nova.", ["What is your name?"], "Nova"),
    ("prompt", "You work at a shop that closes at nine.", ["When does the shop close?"], "9|nine"),
]


def last_answer(model: SmolModel, prompt: str | None, turns: Sequence[str]) -> str:
    settings = Settings(system_prompt=prompt).changed({"sampling.temperature": 0, "sampling.length_penalty": 1})
    history = History(*model.reader(Opening(settings, duplex=True), 0, SYSTEM_PROMPT))
    request = Request(messages=(), turn=0, settings=settings, cut=lambda: False, max_tokens=24)
    answer = ""
    for turn in turns:
        answer = ""
        for result in history.answer(request, [Entry("user", [[turn]])]):
            if isinstance(result, Call):
                answer_calls([result])
            elif isinstance(result, Text):
                answer += result.text
    return answer.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    placement = Placement("cpu", parser.parse_args().threads)
    models = find_models()
    say, transcribe = speaker(), Transcriber(models, bind(placement))
    heard = [[transcribe(say(turn)) for turn in turns] for _, _, turns, _ in CASES]
    talkers: dict[str, type[SmolLayout | VlmLayout]] = {"llm": SmolLayout, "vlm": VlmLayout}
    for role, layout in talkers.items():
        model = SmolModel(BuiltinBackend(Settings()), loadable_llm(models, role), placement, layout)
        scores: Counter[str] = Counter()
        for (kind, prompt, _, wanted), turns in zip(CASES, heard, strict=True):
            answer = last_answer(model, prompt, turns)
            print(f"  {turns[-1]} {answer!r}")
            scores[kind] += bool(re.search(wanted, answer, re.IGNORECASE))
            scores["three words or more"] += len(answer.split()) >= 3
        print(f"{role}: {dict(scores)}")
        model.close()


if __name__ == "__main__":
    main()
