"""Every sound is heard in its own second, beside its own picture."""

import io
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile
from media_files import Voice, piped, shade, strength, write_recording
from PIL import Image
from test_media import likeness, sound_of, tone

from omni_pipeline import OmniError, Recording
from omni_pipeline.media import source
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.media.recording import read_voice
from omni_pipeline.media.sound import SoundTrack

FORMATS = [("mkv", "aac"), ("mkv", "pcm_s16le"), ("ts", "aac"), ("mp4", "aac"), ("mkv", "flac"), ("ts", "mp2")]


def heard(frames, hertz):
    return [second for second, frame in enumerate(frames) if strength(frame.sound, hertz) > 0.05]


def seconds_of(voice):
    return [second for start, end in voice.spans for second in range(round(start), round(end))]


def assert_shades(frames, seconds):
    np.testing.assert_allclose([frame.pictures[0].mean() for frame in frames], [*map(shade, seconds)], atol=3.5)


@pytest.mark.parametrize("seed", range(36))
def test_random_tracks_offsets_gaps_rates_and_lengths(tmp_path, seed):
    random = np.random.default_rng(seed)
    kind, codec = FORMATS[seed % len(FORMATS)]
    is_piped = random.random() < 0.4
    longest = 9 if is_piped else 24  # a pipe must be interleaved within 10 s
    voices = []
    for hertz in (400, 700, 1100)[: random.integers(1, 4)]:
        edges = np.sort(random.choice(longest, 2 * random.integers(1, 4), replace=False))
        spans = (edges + random.uniform(0, 0.2, len(edges))).reshape(-1, 2).tolist()
        gains = [(1,), (1, 1), (0, 1), (1, -1)][random.integers(4)]
        voices.append(Voice(hertz, spans, int(random.choice([16000, 22050, 32000, 44100, 48000])), gains))
    video_s = int(random.integers(1, longest))
    start_s = 0 if kind == "mp4" else int(random.choice([0, 3, 20000]))
    path = write_recording(tmp_path / f"a.{kind}", voices, video_s, codec, start_s)
    frames = list(Recording(piped(tmp_path / "pipe", path.read_bytes()) if is_piped else path))
    for voice in voices:
        assert heard(frames, voice.hertz) == seconds_of(voice)
    assert_shades(frames, [min(second, video_s - 1) for second in range(len(frames))])
    length_s = max(video_s, *(voice.spans[-1][1] for voice in voices))
    assert sum(len(frame.sound) for frame in frames) / 16000 == pytest.approx(length_s, abs=0.3)


@pytest.mark.parametrize("starts", [(0, 0, 0), (500, 0, 9000)])
def test_joined_transport_streams_follow_each_other(tmp_path, starts):
    voices = [Voice(400, [(0, 2)], 48000), Voice(700, [(1, 4)], 48000), Voice(1100, [(0, 4)], 48000)]
    parts = [
        write_recording(tmp_path / "a.ts", [v], 4, start_s=s).read_bytes() for v, s in zip(voices, starts, strict=True)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    frames = list(Recording(tmp_path / "joined.ts"))[:12]
    assert [heard(frames, voice.hertz) for voice in voices] == [[0, 1], [5, 6, 7], [8, 9, 10, 11]]
    assert_shades(frames, [0, 1, 2, 3] * 3)


@pytest.mark.parametrize("cover_bytes", [0, 60000])
def test_joined_mp3_files_are_whole(tmp_path, cover_bytes):
    part = write_recording(tmp_path / "a.mp3", [Voice(400, [(0, 2)], 44100)], codec="libmp3lame").read_bytes()
    size = bytes(cover_bytes >> shift & 127 for shift in (21, 14, 7, 0))
    cover = b"ID3\3\0\0" + size + np.random.default_rng(0).bytes(cover_bytes)
    (tmp_path / "joined.mp3").write_bytes(part + b"TAG" + bytes(125) + cover + part)
    track = SoundTrack(tmp_path / "joined.mp3", "joined", 60)
    assert (track.damaged, float(track.seconds)) == (False, pytest.approx(4, abs=0.2))


def test_a_speaker_who_says_little_and_softly_is_heard(tmp_path):
    call = np.zeros((202 * 8000, 2))
    call[: 201 * 8000, 0] = tone(8000, 201)
    call[200 * 8000 :, 1] = 0.02 * np.sin(2 * np.pi * 700 * np.arange(16000) / 8000)
    soundfile.write(tmp_path / "call.wav", call, 8000)
    *_, both, alone = Recording(tmp_path / "call.wav")
    levels = [strength(both.sound, 440), strength(both.sound, 700), strength(alone.sound, 700)]
    assert levels == pytest.approx([0.5, 0.02, 0.02], rel=0.02)


@pytest.mark.parametrize(("name", "start_s"), [("desktop-and-mic.mkv", 0), ("late-audio.mkv", 6), ("joined.mp3", 0)])
def test_shared_field_files_hold_the_question(shared, name, start_s):
    question = sound_of(shared / "inputs/speech/capital-of-france.wav")
    sound = np.concatenate(list(SoundTrack(shared / "inputs/field" / name, name, 60)))
    assert likeness(sound[start_s * 16000 :], question) > 0.6
    assert not SoundTrack(shared / "inputs/field" / name, name, 60).damaged


def test_shared_lost_packets_are_silence(shared):
    frames = list(Recording(shared / "inputs/field/lost-packets.ts"))
    assert [second for second, frame in enumerate(frames) if frame.sound.std() > 0.01] == [7]


def wav_of_unknown_length(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, "PCM_16", format="WAV")
    return file.getvalue()[:40] + b"\xff\xff\xff\x7f" + file.getvalue()[44:]


def test_a_pipe_is_heard_while_it_is_open_and_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MOST_KEPT_BYTES", 400_000)
    more = threading.Event()
    recording = Recording(piped(tmp_path / "pipe", wav_of_unknown_length(tone(16000, 10)), more, bytes(320_000)))
    frames = iter(recording)
    assert heard([next(frames) for _ in range(9)], 440) == list(range(9))
    assert recording.expected_seconds is None
    more.set()
    assert (len(list(frames)), recording.seconds) == (11, 20)
    with pytest.raises(OmniError, match="can be read only once"):
        list(recording)


def test_a_track_that_pauses_does_not_hold_up_a_pipe(tmp_path):
    path = write_recording(tmp_path / "a.mkv", [Voice(400, [(0, 40)]), Voice(700, [(0, 1)])], 2, "pcm_s16le")
    more = threading.Event()
    frames = iter(Recording(piped(tmp_path / "pipe", path.read_bytes(), more)))
    assert heard([next(frames) for _ in range(20)], 400) == list(range(20))
    more.set()


def test_a_pipe_gives_the_length_and_digest_of_its_file(tmp_path):
    path = write_recording(tmp_path / "a.mkv", [Voice(400, [(0, 3)])], 3)
    file, unread, read = (Recording(each) for each in (path, *(piped(tmp_path / n, path.read_bytes()) for n in "ab")))
    assert len(list(read)) == len(list(read)) == len(list(file))
    assert (unread.seconds, unread.digest()) == (read.seconds, read.digest()) == (file.seconds, file.digest())


def test_a_voice_and_a_still_may_be_pipes(tmp_path):
    voice = read_voice(piped(tmp_path / "voice", wav_of_unknown_length(tone(16000))))
    np.testing.assert_allclose(voice, tone(16000), atol=1e-4)
    Image.new("RGB", (8, 4), "red").save(tmp_path / "a.png")
    assert read_picture(piped(tmp_path / "still", (tmp_path / "a.png").read_bytes()))[3, 7].tolist() == [255, 0, 0]


def test_a_pipe_that_cannot_be_streamed_is_copied_only_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MOST_COPIED_BYTES", 1 << 20)
    with pytest.raises(OmniError, match="cannot be streamed, and is over the limit of 1 MiB"):
        Recording(piped(tmp_path / "pipe", b"\0\0\0\x18ftypisom" + bytes(2 << 20)))


@pytest.mark.slow
def test_duplex_takes_standard_input_and_a_piped_voice(tiny, tmp_path):
    voice = piped(tmp_path / "voice", wav_of_unknown_length(tone(16000)))
    words = ["-m", tiny, "--input", "-", "--ref-audio", voice, "--stream-interval", "0", "-o", tmp_path / "out"]
    sound = wav_of_unknown_length(np.zeros(40000))
    done = subprocess.run([sys.executable, "-m", "omni_pipeline.duplex", *words], input=sound, capture_output=True)
    assert done.returncode == 0, done.stderr
    run = json.loads((tmp_path / "out/perf_report.json").read_text())["omni_pipeline"]
    assert (run["status"], run["frames_expected"], len(run["input"]["digest"])) == ("complete", 3, 16)
