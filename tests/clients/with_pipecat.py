"""A pipecat bot on the Realtime service, with a transport that leads to the caller."""

import asyncio
from contextlib import asynccontextmanager

from caller import FORECAST, INSTRUCTIONS, RATE, URL, Caller
from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.turns.user_turn_strategies import ExternalUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

caller = Caller()
WEATHER = FunctionSchema("get_weather", "Get the current weather in a city", {"city": {"type": "string"}}, ["city"])


class Microphone(BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.listening = asyncio.create_task(self._listen())

    async def push_frame(self, frame, *direction):
        if isinstance(frame, frames.ErrorFrame):
            caller.now["errors"].append(frame.error)
        await super().push_frame(frame, *direction)

    async def _listen(self):
        while True:
            await self.push_audio_frame(frames.InputAudioRawFrame(await caller.microphone(), RATE, 1))


class Speaker(BaseOutputTransport):
    """It plays faster than real time, unless the caller holds it."""

    playing = False

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        if isinstance(frame, frames.InterruptionFrame) and self.playing:
            caller.now["cuts"] += 1
        await super().process_frame(frame, direction)

    async def write_audio_frame(self, frame):
        caller.now["samples"] += frame.num_frames
        self.playing = caller.holds_playback
        await asyncio.sleep(1 if self.playing else 0)  # pipecat gives up on a write that never ends
        return True


async def get_weather(params):
    caller.now["called"].append(params.arguments)
    await params.result_callback(FORECAST)


@asynccontextmanager
async def bot(model="lite", detection=None, tools=()):
    heard = events.AudioInput(transcription=events.InputAudioTranscription(), turn_detection=detection)
    session = events.SessionProperties(audio=events.AudioConfiguration(input=heard), max_output_tokens=60)
    settings = OpenAIRealtimeLLMService.Settings(
        model=model, system_instruction=INSTRUCTIONS, session_properties=session
    )
    llm = OpenAIRealtimeLLMService(api_key="unused", base_url=f"ws{URL[4:]}/v1/realtime", settings=settings)
    llm.register_function("get_weather", get_weather)
    context = LLMContext(tools=ToolsSchema(list(tools))) if tools else LLMContext()
    turns = LLMUserAggregatorParams(user_turn_strategies=ExternalUserTurnStrategies())  # the default loads a model
    user, assistant = LLMContextAggregatorPair(context, user_params=turns)
    user.add_event_handler("on_user_turn_message_added", lambda _, said: caller.now["heard"].append(said.content))
    assistant.add_event_handler("on_assistant_turn_stopped", lambda _, said: caller.now["said"].append(said.content))
    line = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    microphone = Microphone(line)
    worker = PipelineWorker(
        Pipeline([microphone, user, llm, Speaker(line), assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE),
        enable_tracing=False,
    )
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await worker.queue_frame(frames.LLMRunFrame())
    await caller.answered()
    yield worker
    microphone.listening.cancel()
    await worker.cancel()
    await running


async def main():
    caller.step("greeting")
    async with bot():
        await caller.converse()

    caller.step("second greeting")
    async with bot(detection=False, tools=[WEATHER]) as worker:
        for step, question, word in (("push-to-talk", "france", "Paris"), ("tool", "weather", "snow")):
            caller.step(step)
            await worker.queue_frames([frames.UserStartedSpeakingFrame(), frames.InterruptionFrame()])
            await caller.say(question)
            await worker.queue_frame(frames.UserStoppedSpeakingFrame())
            await caller.answered(word)

    caller.step("duplex greeting")
    async with bot("lite-duplex"):
        caller.step("duplex")
        await caller.say("france")
        await caller.answered("Paris")


caller.run(main())
