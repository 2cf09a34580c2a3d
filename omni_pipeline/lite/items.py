"""What `lite`'s listening stages hand to one another, up to the LLM."""

from __future__ import annotations

from dataclasses import dataclass

from omni_pipeline.events import Floats, Picture
from omni_pipeline.inputs import Request, Still
from omni_pipeline.lite.playback import Reply
from omni_pipeline.settings import Settings


@dataclass
class Look:
    """A picture to encode ahead of the question that is being asked."""

    picture: Picture
    superseded: bool = False  # by a later look within the same turn, so the work can be given up


@dataclass
class Pause:
    """The user's speech up to a pause, to transcribe while it is not yet sure that their turn has ended."""

    samples: Floats
    superseded: bool = False  # they have gone on


@dataclass(frozen=True)
class CutIn:
    """A reply that the user's voice stopped. Their words decide whether it goes on."""

    reply: Reply
    after_s: float  # of input, since the user's previous turn had ended


@dataclass(frozen=True)
class Utterance:
    samples: Floats
    reply: Reply | None  # None: the user's turn goes on
    settings: Settings
    cut_in: CutIn | None = None
    picture: Floats | None = None  # the embeddings of what is in view


@dataclass(frozen=True)
class Question:
    """A user's whole turn. It may have no words."""

    text: str
    reply: Reply
    settings: Settings
    cut_in: CutIn | None = None
    picture: Floats | None = None
    english: bool = True
    confidence: float = 1.0  # Whisper's, in the words


@dataclass(frozen=True, kw_only=True)
class Seen(Still):
    """A chat's picture once it has been encoded."""

    embeddings: Floats


@dataclass(frozen=True, kw_only=True)
class ForeignRequest(Request):
    """A chat's request whose last message was spoken in another language than English."""
