"""Edits that make the seeded model hold a known conversation under any seed.

A few channels of each residual stream are kept free of the random weights and
carry the script; every other channel computes as usual. In the LLM, each scripted
token names its successor, and two attention heads of layer 0 look back at the most
recent marked position: one finds how far the turn has got, one whether this unit's
audio was loud. docs/conformance.md describes the conversation that results.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from omni_pipeline.conformance.seeded.decoders import AUDIO_CODES, LLM_HEAD, TTS_RMS
from omni_pipeline.conformance.seeded.seeded_file import SeededFile, Stack
from omni_pipeline.minicpm.bundle import AUDIO_BOS

SPEAK, LISTEN, TTS_BOS = "<|speak|>", "<|listen|>", "<|tts_bos|>"
CHUNK_EOS, TURN_EOS, IM_END = "<|chunk_eos|>", "<|turn_eos|>", "<|im_end|>"

# Spelled as in the vocabulary: "Ġ" is a space and "Ċ" a newline. No word occurs twice.
TURN = (
    ("Hello", "Ġthere", ",", "Ġfriend", CHUNK_EOS),
    ("Ġthis", "Ġvoice", "Ġis", "Ġonly", CHUNK_EOS),
    ("Ġa", "Ġscripted", "Ġtest", "Ġof", CHUNK_EOS),
    ("Ġthe", "Ġwhole", "Ġpipeline", ".", TURN_EOS, CHUNK_EOS),
)
INTERRUPTED = ("Ġplease", "Ġgo", "Ġahead", TURN_EOS)
CHAT_REPLY = ("That", "Ġwas", "Ġmy", "Ġentire", "Ġreply", "!", "<|tts_eos|>", IM_END)
WORDS = [token for line in (*TURN, INTERRUPTED, CHAT_REPLY) for token in line if not token.startswith("<")]

# Audio is loud if the lower 40 log-mel bins average more than this in any 20 ms.
LOUD_LEVEL = 0.38
# The TTS ends this many codes after the last audio_bos, if it is let run so long.
TTS_SPAN = 40

_RESERVED = np.s_[:64]
_ON = 4.0  # the value of a channel that is set
_VOTE = 10.0  # output weight of one vote: about 25 in the logits
_QUERY_GAIN = 300.0

# Channels of the LLM's stream. Scripted tokens have one each from _FIRST_TOKEN on.
_INPUT, _TEXT, _AUDIO, _LOUD_MARK, _HEARD, _TURN_OVER = range(6)
_LINES_DONE = (6, 7, 8)
_FIRST_TOKEN = 9


@dataclass(frozen=True)
class _Head:
    """A scripted head of layer 0. Its RoPE pairs turn slowly enough to rank positions by age."""

    group: int
    pairs: range
    ballast: float  # a query component that meets no key, and so only weakens the others


_PROGRESS = _Head(group=0, pairs=range(29, 57), ballast=0.0)  # reaches back across ten pictures
_LOUDNESS = _Head(group=1, pairs=range(22, 50), ballast=22.0)  # tells neighbours apart


def _set_norm(file: SeededFile, name: str, channels: slice) -> None:
    file.clear_outputs(name, channels)
    file.put(f"{name}.weight", channels, 1.0)


def _reserve(file: SeededFile, dims: Stack, channels: slice) -> None:
    """Let `channels` pass through a decoder unchanged."""
    for layer in range(dims.layers):
        file.clear_outputs(f"blk.{layer}.attn_output", channels)
        file.clear_outputs(f"blk.{layer}.ffn_down", channels)
    _set_norm(file, "output_norm", channels)


def script_audio(file: SeededFile, dims: Stack) -> None:
    """Mark every audio embedding as input, and loud ones as loud."""
    both = np.s_[:2]  # channel 0 is the loudness; 1 stays zero, to cancel LayerNorm's mean
    slope = 100.0
    ceiling = 6.0
    file.clear_outputs("encoder.conv1", both)
    file.put("encoder.conv1.weight", np.s_[:2, :40, 1], slope / 40)
    file.put("encoder.conv1.bias", 0, 1.0 - slope * LOUD_LEVEL)
    file.put("encoder.conv1.bias", 1, 1.0 - slope * LOUD_LEVEL - ceiling)
    file.put("encoder.conv2.weight", np.s_[:, :2], 0.0)
    file.clear_outputs("encoder.conv2", both)
    file.put("encoder.conv2.weight", np.s_[0, 0, 1:], 0.5)
    file.put("encoder.conv2.weight", np.s_[0, 1, 1:], -0.5)
    file.put("encoder.positional_embedding", np.s_[:, :2], 0.0)
    for layer in range(dims.layers):
        file.clear_outputs(f"encoder.blocks.{layer}.attn.out", both)
        file.clear_outputs(f"encoder.blocks.{layer}.mlp.2", both)
    _set_norm(file, "encoder.ln_post", both)
    file.clear_outputs("audio_projector.linear1", np.s_[:1])
    file.put("audio_projector.linear1.weight", np.s_[0, :2], np.array([1.0, -1.0]))
    file.put("audio_projector.linear1.bias", 0, -0.5)
    file.clear_outputs("audio_projector.linear2", _RESERVED)
    file.put("audio_projector.linear2.weight", (_LOUD_MARK, 0), 1.0)
    file.put("audio_projector.linear2.bias", [_INPUT, _AUDIO], _ON)


def script_vision(file: SeededFile) -> None:
    """Keep image embeddings out of the script's channels."""
    file.clear_outputs("resampler.proj", _RESERVED)


def _look_back(
    file: SeededFile, dims: Stack, head: _Head, askers: list[int], marks: list[int], copies: dict[int, int]
) -> None:
    """Make positions with an `askers` channel attend to the latest one with a `marks` channel.

    `copies` maps a channel of the position found to the channel that receives it.
    """
    query = head.group * dims.heads // dims.kv_heads * LLM_HEAD
    key = head.group * LLM_HEAD
    pairs = np.array(head.pairs)
    file.clear_outputs("blk.0.attn_q", np.s_[query : query + LLM_HEAD])
    file.clear_outputs("blk.0.attn_k", np.s_[key : key + LLM_HEAD])
    # The query leads the key by 45 degrees in each pair, so the score falls from distance 0 on.
    file.put("blk.0.attn_q.weight", np.ix_(query + np.r_[pairs, pairs + 64], askers), 1.0)
    file.put("blk.0.attn_q.weight", (query, askers), head.ballast)
    file.put("blk.0.attn_k.weight", np.ix_(key + pairs, marks), 1.0)
    # Scores this large are coarse in F16, so the head feeds nothing but its own channels.
    file.put("blk.0.attn_output.weight", np.s_[:, query : query + LLM_HEAD], 0.0)
    for slot, (source, target) in enumerate(copies.items()):
        file.put("blk.0.attn_v.weight", key + slot, 0.0)
        file.put("blk.0.attn_v.weight", (key + slot, source), 1.0)
        file.put("blk.0.attn_output.weight", (target, query + slot), 1.0)


def script_llm(file: SeededFile, dims: Stack, ids: dict[str, int]) -> None:
    """Write the turn, the interruption and the chat reply into the LLM."""
    successor = {a: b for line in (*TURN, INTERRUPTED, CHAT_REPLY) for a, b in pairwise(line)}
    successor |= {"Ċ": CHAT_REPLY[0], "ĊĊ": CHAT_REPLY[0], CHUNK_EOS: IM_END, LISTEN: IM_END, IM_END: IM_END}
    channel = {token: _FIRST_TOKEN + n for n, token in enumerate([*successor, SPEAK, TTS_BOS])}

    _reserve(file, dims, _RESERVED)
    file.put("token_embd.weight", np.s_[:, _RESERVED], 0.0)
    file.put("token_embd.weight", np.s_[:, [_INPUT, _TEXT]], _ON)
    for token, index in channel.items():
        file.put("token_embd.weight", (ids[token], index), _ON)
        file.put("token_embd.weight", (ids[token], _INPUT), 0.0)

    # Only the two scripted heads use these RoPE pairs in layer 0, so only they feel the large gain.
    pairs = np.union1d(_PROGRESS.pairs, _LOUDNESS.pairs)
    used = np.r_[pairs, pairs + 64]
    _set_norm(file, "blk.0.attn_norm", _RESERVED)
    file.put("blk.0.attn_q.weight", (np.arange(dims.heads)[:, None] * LLM_HEAD + used).ravel(), 0.0)
    file.put("blk.0.attn_q_norm.weight", used, _QUERY_GAIN)
    file.put("blk.0.attn_k_norm.weight", used, 1.0)
    progress = {channel[line[0]]: done for line, done in zip(TURN, _LINES_DONE, strict=False)}
    progress[channel[TURN_EOS]] = _TURN_OVER
    askers = [_INPUT, channel[SPEAK], channel[TTS_BOS]]
    restarts = [channel[token] for token in (LISTEN, IM_END, "ĊĊ")]
    _look_back(file, dims, _PROGRESS, askers, [*progress, *restarts], progress)
    _look_back(file, dims, _LOUDNESS, [_AUDIO, _TEXT], [_LOUD_MARK, _TEXT], {_AUDIO: _HEARD})

    votes = [(channel[a], b, 3) for a, b in successor.items()]
    votes += [(_INPUT, SPEAK, 3), (_HEARD, LISTEN, 6), (_TURN_OVER, LISTEN, 4)]
    votes += [(channel[SPEAK], TURN[0][0], 2), (channel[SPEAK], LISTEN, -4)]
    votes += [(channel[TTS_BOS], CHAT_REPLY[0], 2), (channel[TTS_BOS], INTERRUPTED[0], 1)]
    votes += [(channel[TTS_BOS], LISTEN, -4)]
    for line, done in zip(TURN[1:], _LINES_DONE, strict=True):
        votes += [(channel[SPEAK], line[0], 1), (done, line[0], 2), (done, INTERRUPTED[0], 2)]
    file.put("output.weight", np.s_[:, _RESERVED], 0.0)
    for index, token, count in votes:
        file.put("output.weight", (ids[token], index), count * _VOTE)


def script_tts(file: SeededFile, dims: Stack) -> None:
    """Make the n-th code after audio_bos a random one that equals n modulo 40, and the 41st the end."""
    on = _ON * TTS_RMS
    weight = 12.0
    codes = np.arange(AUDIO_CODES - 1)
    step = codes % TTS_SPAN

    _reserve(file, dims, _RESERVED)
    file.clear_outputs("projector_semantic.linear2", _RESERVED)
    file.put("emb_text.weight", np.s_[:, _RESERVED], 0.0)
    file.put("emb_text.weight", (AUDIO_BOS, 0), on)
    file.put("emb_code.0.weight", np.s_[:, _RESERVED], 0.0)
    file.put("emb_code.0.weight", (codes, step + 1), on)
    file.put("head_code.0.weight", _RESERVED, 0.0)
    file.put("head_code.0.weight", (step, codes), weight)
    file.put("head_code.0.weight", (TTS_SPAN, AUDIO_CODES - 1), 2 * weight)
    file.put("head_code.0.weight", (TTS_SPAN, codes[step == 0]), weight)  # where the end is forbidden, go round again
