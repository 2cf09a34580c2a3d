"""A clock that the test owns. It stands still while any thread of a conversation can work, then jumps."""

import math
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from omni_pipeline.engine import engine
from omni_pipeline.runtime import run, worker
from omni_pipeline.runtime.timeline import Timeline

THREADS = {"MainThread", *(f"omni-{name}" for name in ("input", "vpm", "apm", "llm", "tts", "flow", "vocoder"))}


class Clock(threading.Condition):
    """It takes the place of every condition in the runtime, and so knows what each thread waits for."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._wishes = {}

    def sleep(self, seconds):
        with self:
            self.wait_for(lambda: False, seconds)

    def wait_for(self, ready, timeout=None):
        me, deadline = threading.current_thread(), math.inf if timeout is None else self.now + timeout
        self._wishes[me] = ready, deadline
        try:
            while not ready() and self.now < deadline:
                if not self._jump():
                    self.wait(0.05)  # a thread that ends tells nobody
            return ready()
        finally:
            del self._wishes[me]

    def _jump(self):
        if any(each.name in THREADS and each not in self._wishes for each in threading.enumerate()):
            return False
        soonest = min(deadline for _, deadline in self._wishes.values())
        if not self.now < soonest < math.inf or any(ready() for ready, _ in self._wishes.values()):
            return False
        self.now = soonest
        self.notify_all()
        return True


@contextmanager
def virtual_time(monkeypatch):
    clock = Clock()
    for module in (run, worker):
        monkeypatch.setattr(module, "threading", SimpleNamespace(**vars(threading) | {"Condition": lambda: clock}))
    monkeypatch.setattr(engine, "Timeline", lambda: Timeline(lambda: clock.now))
    try:
        yield clock
    finally:
        clock.now = 1e9  # wakes whoever still sleeps
