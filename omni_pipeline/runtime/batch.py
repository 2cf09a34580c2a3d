"""How a stage asks its module to compute, so that several conversations can share one pass over the weights."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    """One item for a function that takes a batch. The stage that yields it goes on when it has been answered."""

    compute: Callable[[Sequence[Any]], Sequence[Any]]
    item: object
    apart: bool = False  # it is so much work that the others must not wait for it in a batch
    answer: Future[Any] = field(default_factory=Future)

    def can_join(self, other: Call) -> bool:
        return self.compute == other.compute and not (self.apart or other.apart)


Computing = Generator[Call, None, Result]  # use it as `result = yield from ...`


def batched(
    compute: Callable[[Sequence[Item]], Sequence[Result]], item: Item, apart: bool = False
) -> Computing[Result]:
    """`compute` gets this item together with those of the other conversations that wait for it."""
    call = Call(compute, item, apart)
    yield call
    result: Result = call.answer.result()
    return result


def in_its_turn(compute: Callable[[Item], Result], item: Item) -> Computing[Result]:
    """Long work that has no batch. It waits for the more urgent calls of other conversations."""
    return batched(lambda items: [compute(each) for each in items], item, apart=True)


def answer_calls(calls: Sequence[Call]) -> None:
    """Compute calls to one function as a batch. If it raises, they all fail, so one item's fault must not raise."""
    try:
        results = calls[0].compute([call.item for call in calls])
    except BaseException as error:
        for call in calls:
            call.answer.set_exception(error)
    else:
        for call, result in zip(calls, results, strict=True):
            call.answer.set_result(result)


def alone(computing: Computing[Result]) -> Result:
    """Run to the end on the calling thread, outside any pipeline."""
    while True:
        try:
            answer_calls([next(computing)])
        except StopIteration as end:
            result: Result = end.value
            return result
