"""Fork jobs whose pieces are Python calls: small maps and kernels, and steps of any callable."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

from .._loop.outbox import Outbox
from .._loop.waiting import StoppingWaiter, submit_and_wait
from .._sched import ForkJob, ForkSlot, Route
from .._workers.thread import WorkerThread


class PieceRunner:
    def run(self, slot: ForkSlot, worker: WorkerThread) -> int:
        job: PieceJob = slot.job  # type: ignore[assignment]
        copy_context, done = job.context.copy, 0
        for phase, index in slot.take_pieces(worker.permit, worker.shared.scheduler):
            try:
                job.run_piece(copy_context(), phase, index)
            except BaseException as error:
                worker.drop_hooks()
                if not job.on_error(phase, index, error, worker):
                    break
            if worker.hooks is not None:
                worker.drop_hooks()
            done += 1
        return done

    def separate_calls(self, slot: ForkSlot) -> None:
        """Each piece has a context of its own already."""


class PieceJob(ForkJob):
    sink: Outbox
    runner = PieceRunner()

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        outbox: Outbox,
        counts: Sequence[int],
    ) -> None:
        waiter = self._waiter = StoppingWaiter(loop=outbox.loop)
        super().__init__(fn, route, outbox, waiter, self.runner, counts)
        waiter.job = self

    async def run(self, abandon: bool) -> Any:
        await submit_and_wait(self, self.sink, self._waiter, abandon)
        outcome = self.outcome()
        self.release()
        return outcome

    def outcome(self) -> Any:
        return None

    @abc.abstractmethod
    def run_piece(self, context: Context, phase: int, index: int) -> None: ...

    @abc.abstractmethod
    def on_error(self, phase: int, index: int, error: BaseException, worker: WorkerThread) -> bool:
        """Return whether the job goes on."""

    def release(self) -> None:
        super().release()
        self._waiter.job = None
