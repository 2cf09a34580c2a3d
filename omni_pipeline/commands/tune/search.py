"""Keeps a change only if it is faster beyond noise, and leaves the output as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import fmean

from omni_pipeline.commands.tune.candidates import Change
from omni_pipeline.commands.tune.trial import Trial
from omni_pipeline.errors import OmniError
from omni_pipeline.perf.noise import margin

_LEAST_GAIN = 0.03


def spelled(change: Change) -> str:
    return " ".join(f"{name}={value}" for name, value in change.items())


class Search:
    """Tries changes one by one. `measure` runs the starting settings with some; if it raises, `best` still holds."""

    def __init__(
        self, measure: Callable[[Change], Trial], propose: Callable[[Trial], list[Change]], repeats: int
    ) -> None:
        self._measure = measure
        self._propose = propose
        self._repeats = repeats
        self.trial = self._first = measure({})  # `trial` is always a run of the best settings
        self._lags = [self._first.lag_ms]
        self._reproducible = True
        self.tried: list[Change] = []
        self.best: Change = {}
        self.lag_ratio = 1.0  # of the best to the start: the product of each kept change's own

    def untried(self) -> list[Change]:
        return [change for change in self._propose(self.trial) if change not in self.tried]

    def steps(self) -> Iterator[str]:
        """A line of progress for each result."""
        again = self._measure({})
        self._lags.append(again.lag_ms)
        self._reproducible = again.output == self._first.output
        yield f"starting settings: lag {fmean(self._lags):.0f} ms"
        if not self._reproducible:
            yield "two runs of the same settings gave different output, so thread counts cannot be checked, and stay"
        while untried := self.untried():
            try:
                result = self._try(untried[0])
            except OmniError as error:
                result = f"failed: {error}"
            self.tried.append(untried[0])
            yield f"{spelled(untried[0])}: {result}"

    def _try(self, change: Change) -> str:
        if not self._reproducible and any(name.endswith("threads") for name in change):
            return "skipped"
        settings = self.best | change
        trial = self._measure(settings)
        if self._alters(trial):
            return "rejected, since it may alter the output"
        if trial.lag_ms > (1 - _LEAST_GAIN) * fmean(self._lags):
            return f"lag {trial.lag_ms:.0f} ms, no better"
        # Fresh runs in alternation: the first look may have been luck, and the host's speed drifts.
        old, new = [], []
        for _ in range(self._repeats):
            old.append(self._measure(self.best).lag_ms)
            trial = self._measure(settings)
            if self._alters(trial):
                return "rejected, since it may alter the output"
            new.append(trial.lag_ms)
        figures = f"lag {fmean(new):.0f} ms against {fmean(old):.0f}"
        if fmean(old) - fmean(new) <= max(margin(old, new), _LEAST_GAIN * fmean(old)):
            self._lags += old
            return f"{figures}, no better beyond noise"
        self.best = settings
        self.trial = trial
        self._lags = new
        self.lag_ratio *= fmean(new) / fmean(old)
        return f"{figures}, kept"

    def _alters(self, trial: Trial) -> bool:
        """Whether the output may differ. Thread counts change the rounding, and a node's size sets their default."""
        if self._reproducible:
            return trial.output != self._first.output
        return _threads(trial) != _threads(self._first)


def _threads(trial: Trial) -> list[int]:
    return [stage["threads"] for stage in trial.analysis.report.part("stages").values()]
