"""The person on the line, for the programs beside this file. Each runs in its framework's own environment.

A program takes the server's URL and a folder of spoken questions, and prints what happened as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

RATE = 24000
CHUNK_S = 0.05
INSTRUCTIONS = "You are a helpful voice assistant."
FORECAST = "It is snowing, and 7 degrees."
URL, _FOLDER = sys.argv[1:]
_CHUNK_BYTES = 2 * round(CHUNK_S * RATE)
_PATIENCE_S = 120  # ends a hang


def _only_loopback(event, arguments):
    """No telemetry and no download can leave: the program is stopped before the call is made."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        raise SystemExit(f"the framework tried to reach {host}")


sys.addaudithook(_only_loopback)


class Caller:
    """A microphone that never stops, and a record of what came back."""

    def __init__(self):
        self.log = {}  # by step: lists of what was heard, said, called and refused
        self.holds_playback = False  # so that a reply is still playing, however slow the machine
        self._unsaid = b""

    def step(self, name):
        self.now = self.log[name] = {"heard": [], "said": [], "called": [], "errors": [], "cuts": 0, "samples": 0}

    async def microphone(self):
        await asyncio.sleep(CHUNK_S)
        chunk, self._unsaid = self._unsaid[:_CHUNK_BYTES], self._unsaid[_CHUNK_BYTES:]
        return chunk.ljust(_CHUNK_BYTES, b"\0")

    async def say(self, name):
        self._unsaid = (Path(_FOLDER) / name).read_bytes() + bytes(4 * _CHUNK_BYTES)
        await self.until(lambda: not self._unsaid)

    async def answered(self, word=""):
        await self.until(lambda: self.now["samples"] and any(word in text for text in self.now["said"]))

    async def until(self, condition):
        async with asyncio.timeout(_PATIENCE_S):
            while not condition():
                assert not self.now["errors"]
                await asyncio.sleep(0.02)

    async def converse(self):
        """A spoken turn, and a barge-in."""
        self.step("turn")
        await self.say("france")
        await self.answered("Paris")
        self.step("story")
        self.holds_playback = True
        await self.say("story")
        await self.until(lambda: self.now["samples"])
        self.step("barge-in")
        await self.say("italy")
        await self.until(lambda: self.now["cuts"])
        self.holds_playback = False
        await self.answered("Rome")

    def run(self, main):
        try:
            asyncio.run(main)
        finally:
            print(json.dumps(self.log))
