"""How OpenMP's threads wait for each other. Its library reads this once, when torch or llama.cpp loads it."""

from __future__ import annotations

import os

_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def spin_at_barriers() -> None:
    """Keep a team awake between two operators, unless the user has chosen how it waits.

    Each stage has a team, so together they outnumber the CPUs even when only one computes. libgomp then spins 100 times
    before it sleeps, and a TTS step pays for hundreds of wake-ups. The active policy makes that 1000 times.
    """
    if any(name in os.environ for name in _CHOICES):
        return
    os.environ["OMP_WAIT_POLICY"] = "ACTIVE"
    # These are the defaults of GNU's library and of LLVM's. That policy would let an idle team spin for minutes.
    os.environ["GOMP_SPINCOUNT"] = "300000"
    os.environ.setdefault("KMP_BLOCKTIME", "200")
