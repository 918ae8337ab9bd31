"""Turn steps into a job: a compiled one if every kernel is numba's, or else one of Python calls."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import Context

from ..._checks import brief
from ..._sched import Route
from ..._workers.threads.local import LocalWorker
from ..blocked import Waiting
from ..pieces import PieceJob
from .compiled import CompiledChain
from .step import Step, blame, edge

_NO_STEP = Step(max, 1)  # An empty chain is still admitted, refused and cancelled like any other.


def chain_job(
    given: Sequence[Step], route: Route, sink: Waiting, traced: bool
) -> Chain | CompiledChain:
    steps, is_jitted = [], True
    for step in given:
        if not isinstance(step, Step):
            cure = "Unpack it: *steps" if isinstance(step, list | tuple) else "Wrap it in Step()"
            raise TypeError(f"run_steps got {brief(step)}, which is not an aiocpu.Step. {cure}.")
        if step._extent:
            steps.append(step)
            is_jitted &= step._is_jitted
    if is_jitted and steps:
        return CompiledChain(steps, given, route, sink, traced)
    return Chain(steps or [_NO_STEP], given, route, sink)


class Chain(PieceJob):
    def __init__(
        self, steps: Sequence[Step], given: Sequence[Step], route: Route, sink: Waiting
    ) -> None:
        """``steps`` are those of ``given`` that have pieces. Each is a phase."""
        self._steps, self._given = steps, given
        self._cuts = [step._cut(route) for step in steps]
        super().__init__(steps[0]._kernel, route, sink, [cut[0] for cut in self._cuts])

    def run_piece(self, context: Context, phase: int, index: int) -> None:
        step = self._steps[phase]
        context.run(step._kernel, *self._bounds(phase, index), *step._args)

    def _bounds(self, phase: int, index: int) -> tuple[int, int]:
        extent, (count, size) = self._steps[phase]._extent, self._cuts[phase]
        return edge(index, extent, count, size), edge(index + 1, extent, count, size)

    def on_error(self, phase: int, index: int, error: BaseException, worker: LocalWorker) -> bool:
        worker.fail(self, blame(error, self._given, phase, self._bounds(phase, index)))
        return False

    def release(self) -> None:
        super().release()
        self._given = self._steps = ()
