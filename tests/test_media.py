import json
import os
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

from omni_pipeline import OmniError, Recording
from omni_pipeline.media import recording
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.media.recording import NumberedFrames, read_voice
from omni_pipeline.media.sound import SoundTrack


def sound_of(path):
    return np.concatenate([frame.sound for frame in Recording(path)])


def tone(rate, seconds=1.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def likeness(got, want):
    """The best correlation at any lag, since lossy formats add a lead-in."""
    size = len(got) + len(want)
    lags = np.fft.irfft(np.fft.rfft(got, size) * np.fft.rfft(want, size).conj(), size)
    return lags.max() / np.linalg.norm(got) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "gains"),
    [
        ("WAV", "PCM_U8", 8000, [1]),
        ("WAV", "PCM_24", 44100, [0, 1]),
        ("WAV", "DOUBLE", 96000, [1, -1]),
        ("WAVEX", "PCM_32", 48000, [0, 0, 1, 0, 0.01, 0]),
        ("WAVEX", "PCM_16", 48000, [1] * 8),
        ("AIFF", "PCM_16", 22050, [1, 1]),
        ("FLAC", "PCM_24", 16000, [1, 0]),
        ("OGG", "VORBIS", 48000, [0] * 7 + [1]),
        ("MP3", "MPEG_LAYER_III", 44100, [1]),
    ],
)
def test_any_format_rate_and_layout_under_any_name(tmp_path, kind, subtype, rate, gains):
    path = tmp_path / "http:misnamed.wav"
    soundfile.write(path, np.outer(tone(rate), gains), rate, subtype, format=kind)
    sound = sound_of(path)
    assert len(sound) == pytest.approx(24000, abs=400)
    np.testing.assert_allclose(sound[500:23000], tone(16000)[500:23000], atol=0.04)


def test_sixteen_bit_samples_arrive_exactly_even_through_a_pipe(tmp_path):
    pcm = np.random.default_rng(0).integers(-32768, 32768, 20000, np.int16)
    soundfile.write(tmp_path / "a.wav", pcm, 16000)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[(tmp_path / "a.wav").read_bytes()]).start()
    assert np.array_equal(sound_of(tmp_path / "pipe"), pcm / 32768)


def test_a_playlist_cannot_open_other_files(tmp_path):
    soundfile.write(tmp_path / "other.wav", tone(16000), 16000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OmniError, match=r"list\.wav"):
        patch.chdir(tmp_path)
        Recording(tmp_path / "list.wav")


def test_limits(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", tone(16000, 3), 16000)
    monkeypatch.setattr(recording, "LONGEST_INPUT_S", 2)
    with pytest.raises(OmniError, match=r"a\.wav: longer than the limit of 2 s"):
        Recording(tmp_path / "a.wav")
    for size, cause in (((9000, 8000), "64 megapixels"), ((30000, 30000), "64 megapixels"), ((500, 2), "too thin")):
        (tmp_path / "a.pbm").write_bytes(b"P4 %d %d\n" % size)  # a header is enough, since nothing may be decoded
        with pytest.raises(OmniError, match=cause):
            read_picture(tmp_path / "a.pbm")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(OmniError, match="--image"):
        Recording(tmp_path / "a.png")


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
def test_numbered_files_of_one_second_are_one_frame_each(tmp_path, rate):
    for index, samples in enumerate([rate, rate, rate // 2, rate + rate // 8000]):
        soundfile.write(tmp_path / f"{index:04d}.wav", np.zeros(samples), rate)
    frames = NumberedFrames(f"{tmp_path}/", 4)
    assert [len(frame.sound) for frame in frames] == [16000, 16000, 16000, 32000]
    assert frames.expected_seconds == 5


@pytest.mark.parametrize("count", [3, pytest.param(36, marks=pytest.mark.slow)])
def test_the_duplex_test_case_is_analysed_as_whole(cli, shared, tiny, tmp_path, count):
    prefix = shared / "inputs/duplex_omni_test_case/duplex_omni_test_case_"
    assert cli("duplex", "-m", tiny, "--test", prefix, count, "--stream-interval", 0, "-o", tmp_path)[0] == 0
    run = json.loads((tmp_path / "perf_report.json").read_text())["omni_pipeline"]
    assert (run["frames_expected"], run["frames_done"], run["frames_dropped"]) == (count, count, 0)


@pytest.mark.parametrize(
    ("name", "rate", "limit_s"),
    [
        ("a.wav", 16000, 30),
        ("a.wav", 44100, 60),
        pytest.param("a.wav", 16000, 600, marks=pytest.mark.slow),
        ("a.flac", 48000, 30),
        ("a.mp3", 22050, 30),
    ],
)
def test_sound_of_exactly_the_limit_is_taken_and_one_sample_more_is_not(tmp_path, name, rate, limit_s):
    path = tmp_path / name
    soundfile.write(path, np.zeros(limit_s * rate, np.int16), rate)
    assert sum(map(len, SoundTrack(path, name, limit_s))) == limit_s * 16000
    soundfile.write(path, np.zeros(limit_s * rate + 1, np.int16), rate)
    with pytest.raises(OmniError, match=f"longer than the limit of {limit_s} s"):
        SoundTrack(path, name, limit_s)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus")])
def test_the_padding_of_a_lossy_format_is_no_part_of_its_length(tmp_path, name, codec):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(48000, 3)[None], "dbl", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    assert sum(map(len, SoundTrack(tmp_path / name, name, 3))) == 48000


@pytest.mark.parametrize("seconds", [0.1, 60])
def test_the_shortest_and_the_longest_voice_are_taken(tmp_path, seconds):
    soundfile.write(tmp_path / "a.wav", tone(44100, seconds), 44100)
    assert len(read_voice(tmp_path / "a.wav")) == seconds * 16000


@pytest.mark.parametrize("name", ["v.mkv", "v.mp4", "v.ts"])
@pytest.mark.parametrize("rate", [24, 25, 30, 60])
def test_a_video_of_exactly_the_limit_is_taken_with_no_frame_to_spare(tmp_path, monkeypatch, name, rate):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream("mpeg2video", rate=rate, width=32, height=16)
        for _ in range(3 * rate):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 32, 3), np.uint8), "rgb24")))
        container.mux(stream.encode())
    monkeypatch.setattr(recording, "LONGEST_INPUT_S", 3)
    video = Recording(tmp_path / name)
    assert video.seconds == 3
    assert [len(frame.sound) for frame in video] == [16000] * 3


def test_each_second_gets_the_picture_of_its_middle(tmp_path):
    with av.open(tmp_path / "v.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=32, height=16, pix_fmt="bgr0")
        for tenth in (100, 104, 106, 109, 133, 136, 144):  # it starts at 10 s, and has a gap
            frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), tenth, np.uint8), "rgb24")
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    video = Recording(tmp_path / "v.mkv")
    assert [frame.pictures[0][0, 0, 0] for frame in video] == [104, 109, 109, 133, 144]
    assert "no audio track" in video.notices[0]


def test_shared_audio_and_video_forms(shared):
    plain = sound_of(shared / "inputs/speech/capital-of-france.wav")
    paths = [*(shared / "inputs/audio-forms").iterdir(), *(shared / "inputs/video-forms").iterdir()]
    assert len(paths) >= 12
    for path in paths:
        if path.name != "no-audio-track.mp4":
            assert likeness(sound_of(path), plain) > 0.9, path
            assert Recording(path).notices == [], path


def test_shared_videos_are_upright(shared):
    def pictures(name):
        return [frame.pictures[0].astype(float) for frame in Recording(shared / "inputs/video-forms" / name)]

    plain = pictures("plain.mp4")
    assert plain[0].shape == (360, 640, 3)
    for name in ("phone-rotated.mov", "no-audio-track.mp4"):
        assert all(np.abs(a - b).mean() < 5 for a, b in zip(pictures(name), plain, strict=True)), name
    gapped = pictures("screen-capture-vfr.webm")
    assert [np.array_equal(gapped[1], each) for each in gapped[:4]] == [False, True, True, False]


def test_shared_image_forms(shared):
    plain = Image.open(shared / "inputs/image-forms/plain.png").convert("RGB")
    paths = list((shared / "inputs/image-forms").iterdir())
    assert len(paths) >= 6
    for path in paths:
        wanted = plain.convert("L").convert("RGB") if "gray" in path.name else plain
        assert np.abs(read_picture(path) - np.asarray(wanted, float)).mean() < 6, path


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.wav", "empty"),
        ("error-page.wav", "web page"),
        ("header-only.wav", "no samples"),
        ("nan-samples.wav", "NaN"),
        ("lfs-pointer.gguf", "Git LFS pointer"),
    ],
)
def test_shared_broken_files(refused, shared, tiny, tmp_path, name, cause):
    path = shared / "inputs/broken" / name
    words = ("-m", path) if path.suffix == ".gguf" else ("-m", tiny, "--input", path)
    assert cause in refused("duplex", *words, "-o", tmp_path).partition(f"{name}: ")[2]


def test_a_file_that_is_cut_short_runs_with_a_warning(cli, shared, tiny, tmp_path):
    path = shared / "inputs/broken/cut-short.wav"
    code, _, (line,) = cli("duplex", "-m", tiny, "--input", path, "--stream-interval", 0, "-o", tmp_path)
    assert (code, "cut-short.wav is cut short" in line) == (0, True)
