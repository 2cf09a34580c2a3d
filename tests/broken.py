"""`omni-pipeline`, with a vocoder that stalls or aborts at the end of the first turn: FAULT COMMAND..."""

import atexit
import sys
import threading

from omni_pipeline.commands import main
from omni_pipeline.minicpm.speech_stages import VocoderStage
from omni_pipeline.runtime.watchdog import Pulse


def stall(tick=Pulse.tick):
    atexit.register(threading.Event().wait)  # as a library would wait for its hung device
    Pulse.tick = lambda pulse: tick(pulse, 5 * (pulse._stage == "vocoder"))
    threading.Event().wait()


def abort():
    import llama_cpp

    llama_cpp.llama_cpp._lib.ggml_abort(b"here.c", 1, b"broken on purpose")


def process(self, item, healthy=VocoderStage.process):
    if item.final:
        {"stall": stall, "abort": abort}[sys.argv[1]]()
    return healthy(self, item)


if __name__ == "__main__":
    VocoderStage.process = process
    sys.exit(main(sys.argv[2:]))
