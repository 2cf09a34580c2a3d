"""A LiveKit agent on the Realtime model, in no room: its sound comes from the caller and goes back there."""

import asyncio
import time
from contextlib import asynccontextmanager

import aiohttp
from caller import FORECAST, INSTRUCTIONS, RATE, URL, Caller
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool
from livekit.agents.voice import io
from livekit.plugins.openai.realtime import RealtimeModel

caller = Caller()


class Microphone(io.AudioInput):
    async def __anext__(self):
        chunk = await caller.microphone()
        return rtc.AudioFrame(chunk, RATE, 1, len(chunk) // 2)


class Speaker(io.AudioOutput):
    """It plays faster than real time, unless the caller holds it."""

    def __init__(self):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE)
        self._seconds = 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._seconds:
            self.on_playback_started(created_at=time.time())
        self._seconds += frame.duration
        caller.now["samples"] += frame.samples_per_channel

    def flush(self):
        super().flush()
        if not caller.holds_playback:
            self._finish(self._seconds, interrupted=False)

    def clear_buffer(self):
        caller.now["cuts"] += bool(self._seconds)
        self._finish(self._seconds / 2, interrupted=True)

    def _finish(self, played, interrupted):
        if self._seconds:
            self._seconds = 0
            self.on_playback_finished(playback_position=played, interrupted=interrupted)


@function_tool
async def get_weather(city: str):
    """Get the current weather in a city"""
    caller.now["called"].append({"city": city})
    return FORECAST


def note(event):
    if getattr(event.item, "role", None) in ("user", "assistant"):
        caller.now["heard" if event.item.role == "user" else "said"].append(event.item.text_content or "")


@asynccontextmanager
async def agent(model="lite", turns="realtime_llm", tools=()):
    async with aiohttp.ClientSession() as http:
        manual = {"turn_detection": None} if turns == "manual" else {}
        llm = RealtimeModel(model=model, base_url=f"{URL}/v1", api_key="unused", http_session=http, **manual)
        llm.update_options(max_response_output_tokens=60)
        # The defaults would load models of LiveKit's own, and ignore the caller for the first seconds.
        session = AgentSession(llm=llm, vad=None, turn_handling={"turn_detection": turns}, aec_warmup_duration=None)
        session.input.audio = Microphone(label="microphone")
        session.output.audio = Speaker()
        session.on("conversation_item_added", note)
        session.on("error", lambda event: caller.now["errors"].append(str(event.error)))
        await session.start(Agent(instructions=INSTRUCTIONS, tools=list(tools)), record=False)
        yield session
        async with asyncio.timeout(60):
            await session.aclose()


async def main():
    caller.step("greeting")
    async with agent() as session:
        session.generate_reply(instructions="Welcome the caller in one sentence.")
        await caller.answered()
        await caller.converse()

    async with agent(turns="manual", tools=[get_weather]) as session:
        for step, question, word in (("push-to-talk", "france", "Paris"), ("tool", "weather", "snow")):
            caller.step(step)
            session.interrupt()
            session.clear_user_turn()
            await caller.say(question)
            session.commit_user_turn()
            await caller.answered(word)

    caller.step("duplex")
    async with agent("lite-duplex"):
        await caller.say("france")
        await caller.answered("Paris")


caller.run(main())
