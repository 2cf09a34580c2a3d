"""MiniCPM-o's prompts: the system message of duplex, the layout of turn-based chat, and reading aloud."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from omni_pipeline.events import Floats
from omni_pipeline.inputs import Clip, Language, Opening, Request, Still
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.layout import END_THINK, THINK, ChatMl, Entry, plain_instruction
from omni_pipeline.llm.tokenizer import Piece, Tokenizer
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.sight import Seen

DUPLEX_PROMPT = "Streaming Omni Conversation."
_BEFORE_VOICE = "Clone the voice in the provided audio prompt."
_AFTER_VOICE = "As an assistant, you will speak using this voice style."
_AUDIO_START, _AUDIO_END = "<|audio_start|>", "<|audio_end|>"
_NEVER_SAID = ":#@*()[]&/$"
_READ_ALOUD = {"en": "Read the following text aloud. ", "zh": "读出下列文本内容。"}


def duplex_prompt(ids: Vocabulary, opening: Opening, reference: Floats | None) -> list[Piece]:
    """`reference` is the voice's embeddings. The settings' text is tokenized as text, never as markup."""
    if opening.raw_prompt:
        return _raw_prompt(ids, opening.raw_prompt, reference)
    instruction, after = opening.settings.system_prompt, opening.settings.assistant_prompt
    pieces: list[Piece] = [ids["<|im_start|>"], "system\n", DUPLEX_PROMPT if instruction is None else instruction]
    if reference is not None:
        pieces += ["\n", ids[_AUDIO_START], reference, ids[_AUDIO_END]]
    elif after:
        pieces.append("\n")
    return [*pieces, after, ids["<|im_end|>"]]


def reading_prompt(ids: Vocabulary, text: str, language: Language, reference: Floats | None) -> list[Piece]:
    """The accuracy harness's, up to where the text follows as the reply. Its empty thought differs from a chat's."""
    start, end = ids["<|im_start|>"], ids["<|im_end|>"]
    pieces: list[Piece] = []
    if reference is not None:
        voice: list[Piece] = [ids[_AUDIO_START], reference, ids[_AUDIO_END]]
        pieces += [start, "system\nPlease imitate the reference voice", *voice, end, "\n"]
    pieces += [start, "user\n", _READ_ALOUD[language], text, end, "\n"]
    return [*pieces, start, "assistant\n", ids[THINK], "\n", ids[END_THINK], "\n", ids["<|tts_bos|>"]]


def _raw_prompt(ids: Vocabulary, raw: tuple[str, str], reference: Floats | None) -> list[Piece]:
    """The clients open the user's turn at the end of it, and that is the layout's business."""
    before, after = raw[0], raw[1].removesuffix("<|im_start|>user\n")
    if reference is None:
        return [*ids.parse(before.removesuffix(_AUDIO_START) + after.removeprefix(_AUDIO_END))]
    return [*ids.parse(before), reference, *ids.parse(after)]


class ChatLayout(ChatMl):
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, opening: Opening, unspeakable: list[int]) -> None:
        super().__init__(tokenizer, vocabulary, plain_instruction(opening))
        self.reference: Floats | None = None  # the voice's embeddings, once the APM has made them
        self._opening = opening
        self._tts_bos = vocabulary["<|tts_bos|>"]
        self._tts_eos = vocabulary["<|tts_eos|>"]
        self.stops |= {self._tts_eos}
        self._unspeakable = [*unspeakable, *(token for mark in _NEVER_SAID for token in tokenizer.tokenize(mark))]
        self._stills = 0

    def entries(self, request: Request, sounds: Sequence[Floats], pictures: Sequence[Seen]) -> Iterator[Entry]:
        """The request's messages, given the embeddings of its clips and of its pictures in order."""
        heard, seen = iter(sounds), iter(pictures)
        for role, parts in request.messages:
            items: list[list[Piece]] = []
            for part in parts:
                if isinstance(part, Clip):
                    items.append(self._sound(next(heard)))
                elif isinstance(part, Still):
                    items.append(self._picture(next(seen), part))
                else:
                    items.append([part])
            yield Entry(role, items, any(not isinstance(part, str) and part.in_video for part in parts))

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        first, voice = history[0], self._voice(request)
        if voice and first.role == "system" and all(isinstance(piece, str | int) for piece in first.joined()):
            history = [replace(first, items=[*first.items, voice, [_AFTER_VOICE]]), *history[1:]]
        return super().prompt(history, request)

    def cue(self, request: Request) -> list[int]:
        return [self._tts_bos] if request.settings.speech else []

    def forbidden(self, request: Request) -> list[int]:
        return self._unspeakable if request.settings.speech else []

    def reply(self, text: str, request: Request) -> Entry:
        end = [self._tts_eos] if request.settings.speech else []
        return Entry("assistant", [[*self._lead(replace(request, thinking=False)), text, *end]])

    def _lead(self, request: Request) -> list[Piece]:
        if request.thinking:
            return [self._ids[THINK], "\n"]
        return [self._ids[THINK], "\n\n", self._ids[END_THINK], "\n\n", *self.cue(request)]

    def _system(self, request: Request, separator: str) -> list[Piece]:
        if self._opening.raw_prompt:
            return _raw_prompt(self._ids, self._opening.raw_prompt, self.reference)
        before, after = request.settings.system_prompt, request.settings.assistant_prompt
        items: list[list[Piece]] = [[text] for text in (before, after) if text]
        if voice := self._voice(request):
            items = [[_BEFORE_VOICE if before is None else before], voice, [after or _AFTER_VOICE]]
        return self._message(Entry("system", items), separator) if items else []

    def _voice(self, request: Request) -> list[Piece]:
        """A reply that is not spoken has no use for the reference."""
        if self.reference is None or not request.settings.speech:
            return []
        return self._sound(self.reference)

    def _sound(self, embeddings: Floats) -> list[Piece]:
        return [self._ids[_AUDIO_START], embeddings, self._ids[_AUDIO_END]]

    def _picture(self, seen: Seen, still: Still) -> list[Piece]:
        ids = self._ids
        overview, *slices = seen.tiles
        pieces: list[Piece] = []
        if not still.in_video:
            pieces += [ids["<image_id>"], str(self._stills), ids["</image_id>"]]
            self._stills += 1
        pieces += [ids["<image>"], overview, ids["</image>"]]
        for index, piece in enumerate(slices):
            if index and not index % seen.columns:
                pieces.append("\n")
            pieces += [ids["<slice>"], piece, ids["</slice>"]]
        return pieces
