"""Await a fork job; and run one whose pieces are Python calls: small maps, kernels and steps."""

from __future__ import annotations

from contextvars import Context
from typing import Any

from .._loop.waiting import StoppingWaiter, submit_and_wait
from .._sched import ForkSlot, PhasedJob
from .._workers.thread import WorkerThread


async def run_fork(job: Any, abandon: bool) -> Any:
    """Return the job's `outcome`."""
    outbox = job.sink
    waiter = job.receipt = StoppingWaiter(loop=outbox.loop)
    waiter.job = job
    try:
        await submit_and_wait(job, outbox.scheduler.submit_fork, waiter, abandon)
    finally:
        waiter.job = None
    outcome = job.outcome
    job.release()
    return outcome


class PieceRunner:
    def run(self, slot: ForkSlot, worker: WorkerThread) -> int:
        job: PieceJob = slot.job
        copy_context, done = job.context.copy, 0
        for phase, index in job.take_pieces(slot, worker.permit, worker.shared.scheduler):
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


class PieceJob(PhasedJob):
    runner = PieceRunner()
    outcome: Any = None

    def run_piece(self, context: Context, phase: int, index: int) -> None:
        raise NotImplementedError

    def on_error(self, phase: int, index: int, error: BaseException, worker: WorkerThread) -> bool:
        """Return whether the job goes on."""
        raise NotImplementedError
