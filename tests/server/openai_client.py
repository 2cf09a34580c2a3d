"""The official client, pointed at a test's server."""

import base64
import json
from contextlib import contextmanager

import numpy as np
import openai
import soxr
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from serving import PATIENCE_S, b64

from omni_pipeline import Recording
from omni_pipeline.commands.duplex import SAMPLE

_EVENT = TypeAdapter(RealtimeServerEvent)
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def client_of(server, key="unused"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http)


def france():
    """The built-in question: what is the capital of France?"""
    return np.concatenate([frame.sound for frame in Recording(SAMPLE)])


def pcm(text):
    return np.frombuffer(base64.b64decode(text), "<i2") / 32768


class Call:
    """The package reads events leniently, so each is also checked against its types."""

    def __init__(self, connection):
        self.api = connection

    def receive(self):
        event = json.loads(self.api.recv_bytes())
        return _EVENT.validate_python(event)

    def through(self, last):
        events = [self.receive()]
        while events[-1].type != last:
            assert events[-1].type != "error", events[-1]
            events.append(self.receive())
        return events

    def refusal(self):
        return self.through("error")[-1].error

    def update(self, **session):
        self.api.session.update(session={"type": "realtime", **session})
        return self.through("session.updated")[-1].session

    def speak(self, *sounds):
        sound = (soxr.resample(np.concatenate(sounds), 16000, 24000).clip(-1, 1) * 32767).astype("<i2")
        for at in range(0, len(sound), 4800):
            self.api.input_audio_buffer.append(audio=b64(sound[at : at + 4800]))

    def type(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.api.conversation.item.create(item=item)
        return self.through("conversation.item.done")[-1].item

    def respond(self, **response):
        self.api.response.create(response=response)
        return self.through("response.done")


@contextmanager
def call(server, key="unused", model="any"):
    """`first` is session.created, or a refusal."""
    direct = {"model": model, "websocket_connection_options": {"proxy": None}}
    with client_of(server, key) as client, client.realtime.connect(**direct) as connection:
        opened = Call(connection)
        opened.first = opened.receive()
        yield opened


def of(kind, events):
    return [event for event in events if event.type.endswith(kind)]


def words(events):
    return "".join(event.delta for event in events if event.type.endswith(("transcript.delta", "text.delta")))


def sound(events):
    return np.concatenate([pcm(event.delta) for event in of("output_audio.delta", events)])
