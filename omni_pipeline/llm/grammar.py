"""Holds a reply to a JSON schema, or to the form of a call, through llguidance. Only the logits are touched."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError
from omni_pipeline.llm.tokenizer import Tokenizer
from omni_pipeline.text import one_line

# One way to space it, or a weak model would write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CLOSERS = (b"}", b"]", b",")


def json_rule(schema: Mapping[str, Any], *, strict: bool = False) -> str:
    """A rule's body in llguidance's Lark. Unless `strict`, a keyword that cannot be enforced is passed over."""
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def check_schema(schema: object, what: str, *, strict: bool = False) -> None:
    if not isinstance(schema, Mapping):
        raise OmniError(f"{what}: a JSON schema should be a dict")
    try:
        problem = llguidance.LLMatcher.validate_grammar(f"start: {json_rule(schema, strict=strict)}")
    except (TypeError, ValueError) as error:
        problem = str(error)
    if problem:
        cause = problem.splitlines()[0].split("): ", 1)[-1]
        raise OmniError(f"{what}: this JSON schema cannot be followed: {one_line(cause)}")


class Tokens:
    """A vocabulary as llguidance takes it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes], stops: Collection[int]) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # so that `_KNOWN` lets go of a closed engine
        special = {token for token, piece in enumerate(pieces) if not piece} | set(stops)
        self.tokens = [f"<{token}>".encode() if token in special else piece for token, piece in enumerate(pieces)]
        self.special_token_ids = sorted(special)
        self.eos_token_id = min(stops)
        self.ids = {piece: token for token, piece in enumerate(pieces) if token not in special}

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._tokenizer.tokenize(text.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == text:
            return list(tokens)
        return self._longest_first(text)  # SentencePiece has put a space before it

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            size = next((size for size in range(min(len(text), 32), 0, -1) if text[:size] in self.ids), 1)
            if text[:size] in self.ids:
                tokens.append(self.ids[text[:size]])
            text = text[size:]
        return tokens


class Lexicon:
    """What every grammar over one vocabulary shares. It takes up to a second or two to make."""

    def __init__(self, tokens: Tokens) -> None:
        self.ids = tokens.ids
        self.end = tokens.eos_token_id
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))


_KNOWN = weakref.WeakKeyDictionary[Tokenizer, Lexicon]()


def lexicon_of(tokenizer: Tokenizer, piece: Callable[[int], bytes], size: int, stops: Collection[int]) -> Lexicon:
    if tokenizer not in _KNOWN:
        _KNOWN[tokenizer] = Lexicon(Tokens(tokenizer, [piece(token) for token in range(size)], stops))
    return _KNOWN[tokenizer]


class Constraint:
    """One reply's way through a grammar."""

    def __init__(self, lexicon: Lexicon, grammar: str, stops: Collection[int]) -> None:
        self._lexicon = lexicon
        self._stops = list(stops)
        self._matcher = llguidance.LLMatcher(lexicon.compiled, grammar, log_level=0)
        self._check()

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The tokens that must come next, which need not be drawn."""
        return self._matcher.compute_ff_tokens()

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        allowed[self._stops] = allowed[self._lexicon.end]
        return allowed

    def way_out(self, allowed: NDArray[np.bool_]) -> int | None:
        """The token that closes the innermost string, list or object, or the whole, if one may come next."""
        ids = self._lexicon.ids
        closers = [ids[text] for text in _CLOSERS if text in ids and allowed[ids[text]]]
        if len(closers) == len(_CLOSERS):  # only inside a string may all of them come
            closers = [ids[b'"']] if allowed[ids[b'"']] else []
        if allowed[self._lexicon.end]:
            return self._lexicon.end
        return closers[0] if closers else None

    def accepts(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def take(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OmniError(f"the reply cannot be held to its schema: {self._matcher.get_error().splitlines()[0]}")
