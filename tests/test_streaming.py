"""Each cache and overlap against the plain way of computing the same thing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.builtin.slots import Slots
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioChunk, CodeWindow
from omni_pipeline.minicpm.mel import MelStream, clip_mel, whisper_filters
from omni_pipeline.minicpm.token2wav import SILENCE_CODE, CodeBuffer, WaveStream, mel_frames
from omni_pipeline.runtime.placement import Placement

BACKEND = BuiltinBackend(Settings())


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def plain_mel(samples, floor):
    power = torch.stft(
        torch.tensor(samples).double(), 400, 160, window=torch.hann_window(400).double(), return_complex=True
    )
    mel = np.log10(np.maximum(whisper_filters() @ power.abs().numpy() ** 2, 1e-10))[:, : len(samples) // 160]
    return (np.maximum(mel, mel.max() - 8 if floor else -np.inf) + 4) / 4


def test_streamed_mel_equals_the_whole_window_recomputed():
    sound = noise(42, 16000) * 1e-5
    sound[2] *= 1e5  # sets the floor until the window slides past it
    sound[19, 15440:15500] = 0.5  # where the window begins after its second slide
    stream, whole, start = MelStream(whisper_filters()), np.r_[np.zeros(560), sound.ravel()], 0
    for k, second in enumerate(sound):
        end = 16480 + 16000 * k
        start += 160000 * (end - start >= 480000)
        first = 100 * k - start // 160
        wanted = plain_mel(whole[start:end], end - start >= 80000)[:, max(first - 2, 0) : first + 102]
        np.testing.assert_allclose(stream.push(second), wanted, atol=1e-4)


@pytest.mark.parametrize("length", [1600, 41001, 479900, 480000])
def test_a_clips_mel_equals_that_of_the_padded_clip(length):
    sound = noise(length) * 1e-5
    sound[-20:] = 0.9
    wanted = plain_mel(np.pad(sound, (0, 480000 - length)), True)[:, : -(-length // 160)]
    np.testing.assert_allclose(clip_mel(whisper_filters(), sound), wanted, atol=1e-4)


def test_the_audio_cache_gives_what_the_block_mask_gives(tiny):
    encoder, mel = BACKEND.audio(Bundle(tiny), Placement()), noise(80, 302) / 4
    pieces = encoder.stream([AudioChunk(0, mel[:, :102], 0)]) + encoder.stream([AudioChunk(0, mel[:, 98:202], 1)])
    whole = encoder.clip(mel)
    pieces += encoder.stream([AudioChunk(0, mel[:, 198:], 1)])
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-4)


@given(st.integers(20, 160), st.lists(st.integers(2, 56), max_size=12), st.booleans(), st.sampled_from([None, 56]))
def test_slots_hold_what_the_makers_growing_list_holds(prompt, windows, newest_first, padded):
    slots = Slots(prompt, 100, 56, newest_first=newest_first)
    buffer, plain = dict(enumerate(range(prompt))), list(range(prompt))
    for number, frames in enumerate(windows):
        rows = [(number, frame) for frame in range(padded or frames)]
        new, places = slots.admit(frames, padded)
        buffer.update(zip(new, rows, strict=True))
        plain = rows[:frames] + plain if newest_first else plain + rows[:frames]
        assert {place: buffer[slot] for slot, place in enumerate(places) if place >= 0} == dict(enumerate(plain))
        plain = plain[:prompt] + plain[-100:] if len(plain) > prompt + 100 else plain
    assert slots.overwritten == {slot for slot in range(prompt) if buffer[slot] != slot}


@given(st.lists(st.integers(0, 60), min_size=1, max_size=6))
def test_every_code_is_heard_once(chunks):
    buffer, heard, count = CodeBuffer(), [], 0
    for index, size in enumerate(chunks):
        for codes, final in buffer.add(range(count, count + size), index == len(chunks) - 1):
            assert (3 if final else 8) <= len(codes) <= 28
            heard += codes[: mel_frames(len(codes), final) // 2]
        count += size
    silence = 3 if len(chunks) == 1 else max(3, 8 - chunks[0])
    assert heard == [SILENCE_CODE] * silence + list(range(count))


@pytest.mark.parametrize(("first", "last"), [(0, 0), (4, 25)])
def test_every_chunk_of_a_turn_gives_sound_and_each_middle_one_a_second(tiny, first, last):
    buffer, stream, lengths = CodeBuffer(), WaveStream(BACKEND.vocoder(Bundle(tiny), Placement())), []
    for size, ends_turn in ((first, False), (25, False), (last, True)):
        lengths.append([])
        for window, final in buffer.add([7] * size, ends_turn):
            mel = noise(80, mel_frames(len(window), final))
            lengths[-1].append(len(stream.push(mel, noise(*stream.noise_shape(mel)), final)))
    assert all(sizes and min(sizes) > 0 for sizes in lengths)
    assert lengths[1] == [24000]


def test_only_a_turns_first_chunk_is_flushed_short():
    buffer = CodeBuffer()
    assert [[len(codes) for codes, _ in buffer.add([1] * size, False)] for size in (9, 9, 25)] == [[12], [], [28]]


@pytest.mark.parametrize("codes", [0, 1, 24, 25, 26, 28, 53])
def test_a_turn_has_960_samples_for_each_code(tiny, codes):
    stream, samples = WaveStream(BACKEND.vocoder(Bundle(tiny), Placement())), 0
    for window, final in CodeBuffer().add([7] * codes, True):
        mel = noise(80, mel_frames(len(window), final))
        samples += len(stream.push(mel, noise(*stream.noise_shape(mel)), final))
    assert samples == 960 * (codes + 3)


def turn(flow):
    sizes = [(12, False), *[(28, False)] * 4, (9, False), (5, True)]
    windows = [CodeWindow(0, range(n), noise(80, mel_frames(n, final)), final) for n, final in sizes]
    return np.hstack([flow.run([window])[0] for window in windows])


def test_a_cleared_flow_is_a_fresh_flow(tiny):
    flow = BACKEND.flow(Bundle(tiny), Placement())
    first, carried_on = turn(flow), turn(flow)
    flow.clear(0)
    assert np.array_equal(turn(flow), first)
    assert not np.allclose(carried_on, first, atol=0.01)
