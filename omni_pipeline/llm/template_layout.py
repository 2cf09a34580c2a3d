"""A prompt laid out by the Jinja chat template in a model's own file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from omni_pipeline.events import Tool
from omni_pipeline.inputs import Request
from omni_pipeline.llm.calls import CallFormat, Spelling
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.layout import END_THINK, TAG, THINK, Entry, Layout
from omni_pipeline.llm.template import ChatTemplate, call_id
from omni_pipeline.llm.tokenizer import TemplateTokenizer
from omni_pipeline.llm.tool_prompt import as_function

_BREAK = "\ufdd0"  # no character of Unicode. It splits a control token's name where a message spells one


class TemplateLayout(Layout):
    def __init__(self, tokenizer: TemplateTokenizer, template: ChatTemplate, instruction: str) -> None:
        self.stops = tokenizer.stops
        self.piece = tokenizer.piece
        self._tokenizer: TemplateTokenizer = tokenizer
        self._template = template
        self._instruction = instruction
        names = [re.escape(name) for name in tokenizer.control_names if len(name) > 1]
        self._controls = re.compile("|".join(names) or "(?!)")

    @property
    def call_format(self) -> CallFormat:
        own = self._template.call_format
        if own is None:
            return super().call_format
        ends = [own.last.find(self._tokenizer.name(stop)) for stop in self.stops]  # the template ends the message too
        return replace(own, last=own.last[: min((end for end in ends if end >= 0), default=None)].rstrip())

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        tokenizer, form = self._tokenizer, request.form
        if self._instruction and history[0].role != "system":
            history = [Entry("system", [[self._instruction]]), *history]
        tools = {"tools": [as_function(tool) for tool in form.tools]} if form.tools and self._knows_tools else {}
        text = self._template.render(
            messages=list(self._messages(history)),
            **tools,
            bos_token=tokenizer.name(tokenizer.bos),
            eos_token=tokenizer.name(tokenizer.eos),
            enable_thinking=request.thinking,
        )
        if self._template.mentions(THINK):
            text = _with_thought(text, request.thinking)
        tokens: list[Position] = [token for part in text.split(_BREAK) for token in tokenizer.markup(part)]
        if tokenizer.wants_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        return tokens

    def markup(self, text: str) -> list[int]:
        return self._tokenizer.markup(text)

    def spell(self, text: str, tags: re.Pattern[str] = TAG) -> Spelling:
        """Only a call in the template's own format holds special tokens: a message is always plain text."""
        return super().spell(text, tags) if self._knows_tools else [text]

    @property
    def _knows_tools(self) -> bool:
        return self._template.call_format is not None

    def _describe_tools(self, tools: Sequence[Tool]) -> str:
        return "" if self._knows_tools else super()._describe_tools(tools)

    def _with_calls_as_text(self, history: Sequence[Entry]) -> Sequence[Entry]:
        return history if self._knows_tools else super()._with_calls_as_text(history)

    def _with_note(self, history: Sequence[Entry], note: Spelling) -> list[Entry]:
        """Where the template takes no system message, the note goes ahead of the first message."""
        if self._template.takes_system:
            return super()._with_note(history, note)
        first, *rest = history
        return [replace(first, items=[[*note, "\n"], *first.items]), *rest]

    def _messages(self, history: Sequence[Entry]) -> Iterator[dict[str, object]]:
        """Results answer the calls before them in order."""
        names: list[str] = []  # of the calls so far
        answered = 0
        for entry in history:
            message = self._template.message(entry.role, self._plain("".join(map(str, entry.joined()))))
            if entry.calls:
                answered = len(names)
                message["tool_calls"] = [
                    self._template.call(number, self._plain(call.name), self._plain(call.arguments))
                    for number, call in enumerate(entry.calls, len(names))
                ]
                names += [self._plain(call.name) for call in entry.calls]
            elif entry.role == "tool" and answered < len(names):
                message |= {"tool_call_id": call_id(answered), "name": names[answered]}
                answered += 1
            yield message

    def _plain(self, text: str) -> str:
        """The text, with a break after the first character of each control token's name."""
        return self._controls.sub(lambda name: name[0][0] + _BREAK + name[0][1:], text)


def _with_thought(prompt: str, thinking: bool) -> str:
    """Templates differ in whether they open a thought, close an empty one, or leave both to the model."""
    bare = re.sub(rf"{THINK}\s*({END_THINK}\s*)?$", "", prompt)
    if thinking:
        return f"{bare}{THINK}\n"
    return prompt if prompt.rstrip().endswith(END_THINK) else f"{bare}{THINK}\n\n{END_THINK}\n\n"
