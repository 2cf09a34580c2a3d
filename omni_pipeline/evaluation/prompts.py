"""The harness's multiple-choice prompt, and how it reads a reply. Their oddities count, so they are kept."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

LETTERS = ("A", "B", "C", "D")
BEFORE_VOICE = "<|im_start|>system\n模仿音频样本的音色并生成新的内容。\n<|audio_start|>"
AFTER_VOICE = (
    "<|audio_end|>你的任务是用这种声音模式来当一个助手。"
    "请认真、高质量地回复用户的问题。请用高自然度的方式和用户聊天。<|im_end|>\n"
)
_INSTRUCTION = (
    "Carefully read the following question and select the letter corresponding to the correct answer."
    "Highlight the applicable choices without giving explanations."
)
_LAST_LINE = "Please select the correct answer from the options above. Only respond with the letter."
_FREE_CAPITAL = re.compile("(?<![a-zA-Z])[A-D](?![a-zA-Z])")


def video_mme_prompt(question: str, options: Sequence[str]) -> str:
    return "\n".join([_INSTRUCTION, question, "Options:", *options])


def daily_omni_prompt(question: str, options: Sequence[str]) -> str:
    """The options come lettered, and get a second letter."""
    lettered = [f"{letter}. {option}" for letter, option in zip(string.ascii_uppercase, options, strict=False)]
    return f"{video_mme_prompt(question, lettered).rstrip()}\n{_LAST_LINE}"


def video_mme_letter(reply: str) -> str:
    """The letter that a reply chooses. It is empty if there is none."""
    alone = reply.strip().rstrip(".").strip().upper()
    if alone in LETTERS:
        return alone
    found = _FREE_CAPITAL.search(reply)
    return found[0] if found else ""


def daily_omni_letter(reply: str) -> str:
    return video_mme_letter(reply.replace("<|tts_eos|>", ""))
