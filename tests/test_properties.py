"""Our own parsers and queues on made-up input. Reports have theirs in test_report_reading.py."""

import threading
import unicodedata
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from test_runtime import Out, Seen, chain, emit, forward, running

from omni_pipeline import Frame, Interrupted, OmniError, load_settings
from omni_pipeline.devices.ascend import smi
from omni_pipeline.media.framing import Framer
from omni_pipeline.runtime.channel import Channel
from omni_pipeline.settings.loading import VARIABLES, setting_names
from omni_pipeline.text import one_line

VALUES = [
    "1",
    "-1",
    "1e400",
    "9" * 5000,
    "true",
    "True",
    "''",
    "'~nobody-here/x'",
    '"\\u0000"',
    "[[]]",
    "{}",
    "2020-01-01",
]
LINES = st.builds("{} = {}".format, st.sampled_from(setting_names()), st.sampled_from(VALUES))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.toml"
    return lambda data: path.write_bytes(data) * 0 or load_settings(path, environ={})


@given(st.binary() | st.lists(LINES | st.text(max_size=9), max_size=3).map(lambda lines: "\n".join(lines).encode()))
@example(b"model = '~nobody-here/x'")
@example(b'model = "\\u0000"')
@example(b"seed = " + b"9" * 5000)
@example(b"seed = " + b"[" * 5000)
def test_any_config_is_taken_or_refused_by_name(read, data):
    try:
        settings = read(data)
    except OmniError as error:
        assert "config.toml" in str(error) or "graph_capture" in str(error)
    else:
        assert "\0" not in str(settings.model) and settings.version == 1


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.integers(1, 4096),
    st.text(st.characters(categories=["L", "N", "Zs"])),
)
def test_how_a_config_was_saved_changes_nothing(read, encoding, newline, case, depth, prompt):
    lines = [
        f"{case('system_prompt')} = '{prompt}'",
        case("device = 'cpu'"),
        case(f"[stages.tts]{newline}queue = {depth}"),
    ]
    settings = read(newline.join(lines).encode(encoding))
    assert (settings.system_prompt, settings.device, settings.stages.tts.queue) == (prompt, "cpu", depth)


@given(st.sampled_from(list(VARIABLES)), st.text())
@example("OMNI_T2W_PROFILE", "\u00b2")
def test_any_variable_is_taken_or_refused_by_name(name, value):
    try:
        load_settings(environ={name: value})
    except OmniError as error:
        assert str(error).startswith(name)


@given(data=st.data())
def test_a_damaged_npu_smi_answer_never_crashes_or_invents_a_chip(shared, data):
    path = data.draw(st.sampled_from(sorted((shared / "inputs/npu-smi").glob("[imtu]*.txt"))))
    text, parse = path.read_text(), getattr(smi, f"parse_{path.name.split('-')[0]}")
    whole = parse(text)
    assert parse(text.replace("\n", "\r\n")) == whole
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.sampled_from(["", "NA", "|", "-", ",", "9-1", "/", "\ufffd", "99999"]))
    damaged = text[:start] + damage + text[start + data.draw(st.integers(0, 200)) :]
    with mock.patch.object(smi, "ask", return_value=damaged):
        found = smi.Smi()._ask(parse) or ()
    assert len(found) <= len(whole) + damage.count("9")  # a number can make a chip of a controller's row


@given(st.lists(st.integers(0, 25), max_size=12), st.integers(1, 10))
def test_framing_keeps_every_sample_and_every_word_in_order(sizes, frame_samples):
    framer, sound = Framer(frame_samples), np.arange(1, sum(sizes) + 1, dtype=np.float32)
    packets = [Frame(part, text=f"{n},") for n, part in enumerate(np.split(sound, np.cumsum(sizes, dtype=int)))]
    frames = [*(frame for packet in packets for frame in framer.add(packet)), *framer.flush()]
    assert {len(frame.sound) for frame in frames} == {frame_samples}
    assert np.array_equal(np.trim_zeros(np.concatenate([frame.sound for frame in frames])), sound)
    assert "".join(frame.text for frame in frames) == "".join(packet.text for packet in packets)


@given(st.lists(st.sampled_from(["put", "put", "take", "done", "discard"])))
def test_a_queue_is_a_list_with_a_place_for_the_item_in_work(actions):
    queue, waiting, taken = Channel(depth=2), [], []
    for number, action in enumerate(actions):
        if action == "put":
            queue.put(number)
            waiting.append(number)
        elif action == "take" and waiting and not taken:
            taken = [waiting.pop(0)]
            assert queue.take() == taken
        elif action == "done":
            queue.done()
            taken = []
        elif action == "discard":
            queue.discard(lambda item: item % 2)
            waiting = [item for item in waiting if not item % 2]
        assert (queue.items(), len(queue)) == (taken + waiting, len(taken + waiting))


@given(st.lists(st.booleans(), max_size=15), st.integers(1, 3))
def test_interruptions_from_outside_lose_no_input_and_nothing_that_follows_them(cuts, depth):
    def listen(item):
        yield Seen(value=item)
        yield item

    def feed():
        with suppress(OmniError):
            for frame, cut in enumerate(cuts, 1):
                run.push(frame, frame)
                if cut:
                    run.barrier("s0")
                    run.interrupt()
            run.end()

    with running(chain(listen, forward, emit, depth=depth)) as run:
        threading.Thread(target=feed, name="omni-feed").start()
        events = list(run.events())
    frames, last = list(range(1, len(cuts) + 1)), max((n for n, cut in enumerate(cuts, 1) if cut), default=0)
    after = max((index for index, event in enumerate(events) if isinstance(event, Interrupted)), default=0)
    assert [event.value for event in events if isinstance(event, Seen)] == frames
    assert [event.value for event in events[after:] if isinstance(event, Out)] == frames[last:]


@given(st.text(st.characters() | st.sampled_from("\x1b\x9b\r\n\x85\u2028\u202e\ud800")))
def test_text_for_a_terminal_keeps_its_letters_and_no_control(text):
    line = one_line(text)
    assert len(line.splitlines()) <= 1
    assert not {unicodedata.category(each) for each in line} & {"Cc", "Cs"} and "\u202e" not in line
    assert list(filter(str.isalnum, line)) == list(filter(str.isalnum, text))
