"""Input at and past each limit, and pictures that are shrunk as they are decoded."""

import struct
import subprocess
import sys

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from media_files import Voice, write_recording
from PIL import Image

from omni_pipeline import OmniError, Recording
from omni_pipeline.media import recording, track
from omni_pipeline.media.length import PADDING_S, stated_seconds
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.media.sound import SoundTrack

TOO_LONG_S = 4 * 3600 + 300
CAPPED = """
import resource, sys
import psutil
from omni_pipeline import OmniError
from omni_pipeline.media import recording, pictures
cap = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
readers = {"input": recording.Recording, "image": pictures.read_picture, "voice": recording.read_voice}
try:
    readers[sys.argv[1]](sys.argv[2])
except OmniError as error:
    print(error)
"""


def long_wav(path):
    soundfile.write(path, np.zeros(1), 16000)
    with path.open("r+b") as file:
        file.seek(40)
        file.write(struct.pack("<I", TOO_LONG_S * 32000))
        file.truncate(44 + TOO_LONG_S * 32000)


def long_mp3(path):
    options = {"write_xing": "0", "id3v2_version": "0"}
    minute = write_recording(path, [Voice(0, [(0, 60)], 8000)], codec="libmp3lame", options=options).read_bytes()
    path.write_bytes(minute * (TOO_LONG_S // 60))


def long_gap(path, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        for second in (0, TOO_LONG_S):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, second * 8000
            container.mux(stream.encode(frame))


def huge_video(path):
    Image.new("1", (15000, 15000)).save(path, "PNG")
    picture = av.Packet(path.read_bytes())
    with av.open(path, "w") as container:
        picture.stream = container.add_stream("png", rate=1, width=15000, height=15000, pix_fmt="monob")
        picture.pts = picture.dts = 0
        container.mux(picture)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "name", "write", "limit"),
    [
        ("input", "a.wav", long_wav, "4 hours"),
        ("input", "a.mp3", long_mp3, "4 hours"),
        ("input", "a.mkv", long_gap, "4 hours"),
        ("input", "live.mkv", lambda path: long_gap(path, live="1"), "4 hours"),
        ("input", "a.mov", huge_video, "64 megapixels"),
        ("input", "a.mkv", lambda path: write_recording(path, [Voice(400, [(0, 0.1)])] * 33), "32 audio tracks"),
        ("voice", "a.wav", long_wav, "60 s"),
        ("image", "a.png", lambda path: Image.new("1", (9000, 9000)).save(path), "64 megapixels"),
    ],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path, use, name, write, limit):
    write(tmp_path / name)
    done = subprocess.run([sys.executable, "-c", CAPPED, use, tmp_path / name], capture_output=True, text=True)
    assert done.stdout.endswith(f"the limit of {limit}\n"), done


def test_only_the_start_is_decoded_before_the_first_frame_and_a_later_fault_is_still_named(tmp_path, monkeypatch):
    sound = np.zeros(600 * 8000, np.float32)
    sound[100 * 8000] = np.nan
    soundfile.write(tmp_path / "a.wav", sound, 8000, "FLOAT")
    decoded, to_float = [], track._to_float
    monkeypatch.setattr(track, "_to_float", lambda frame: decoded.append(frame.samples) or to_float(frame))
    frames = iter(Recording(tmp_path / "a.wav"))
    next(frames)
    assert sum(decoded) < 35 * 8000
    with pytest.raises(OmniError, match=r"a\.wav: it holds NaN or infinite samples, near (99|100)\.\d s"):
        list(frames)


@pytest.mark.parametrize("rate", [8000, 48000])
@pytest.mark.parametrize("name", ["a.aac", "a.mkv", "a.ts"])
def test_aac_of_exactly_the_limit_is_taken_whatever_holds_it(tmp_path, monkeypatch, name, rate):
    monkeypatch.setattr(recording, "LONGEST_INPUT_S", 3)
    path = write_recording(tmp_path / name, [Voice(400, [(0, 3)], rate)])
    assert SoundTrack(path, name, 3).seconds == Recording(path).seconds == 3
    write_recording(path, [Voice(400, [(0, 3.7)], rate)])
    with pytest.raises(OmniError, match="longer than the limit of 3 s"):
        SoundTrack(path, name, 3)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mkv", {}), ("a.mkv", {"live": "1"}), ("a.ts", {}), ("a.aac", {})]
)
def test_the_stated_length(tmp_path, name, options):
    path = write_recording(tmp_path / name, [Voice(400, [(0, 7)])], options=options)
    assert 7 <= stated_seconds(path) <= 7 + PADDING_S
    with pytest.raises(OmniError, match="longer than the limit of 6 s"):
        stated_seconds(path, 6)


@pytest.mark.parametrize("copies", [1, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_silent_start_does_not_make_a_file_seem_longer(tmp_path, copies):
    silent, loud = (write_recording(tmp_path / "a.aac", [Voice(hz, [(0, 10)])]).read_bytes() for hz in (0, 400))
    (tmp_path / "a.aac").write_bytes(silent + loud * copies)
    seconds = 10 * (1 + copies)
    assert stated_seconds(tmp_path / "a.aac", 1.2 * seconds) == pytest.approx(seconds, rel=0.02)


def photo(path):
    """Stored on its side, as a phone does. Upright, it is 600 high and 400 wide, with a white top."""
    pixels = np.zeros((400, 600, 3), np.uint8)
    pixels[:, :300] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(pixels)
    if path.suffix == ".heic":
        pillow_heif.encode("RGB", image.size, image.tobytes(), path, exif=exif.tobytes(), tile_size=256)
    else:
        image.save(path, exif=exif)
    return path


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.jpg", "a.png"])
def test_a_photo_is_upright_whole_or_shrunk_and_is_no_recording(tmp_path, name):
    path = photo(tmp_path / name)
    for most_pixels, shape in ((None, (600, 400)), (10**6, (600, 400)), (15000, (150, 100))):
        picture = read_picture(path, most_pixels)
        top, bottom = np.split(picture, 2)
        assert (picture.shape[:2], top.mean() > 245, bottom.mean() < 10) == (shape, True, True)
    with pytest.raises(OmniError, match="a still picture; give it with --image"):
        Recording(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(OmniError, match=name):
        read_picture(path)


def test_the_shared_heic_photo(shared):
    assert read_picture(shared / "inputs/field/photo.heic").std() > 10


def test_a_video_is_shrunk_as_it_is_decoded(tmp_path):
    path = write_recording(tmp_path / "a.mp4", [], 2, size=(640, 360))
    assert [frame.pictures[0].shape for frame in Recording(path, most_pixels=160 * 90)] == [(90, 160, 3)] * 2
