"""Await a fork job; and run one whose pieces are Python calls: small maps, kernels and steps."""

from __future__ import annotations

from contextvars import Context
from typing import Any

from .._loop.scopes import in_cancelled_scope, raise_if_cancelled
from .._loop.waiting import StoppingWaiter, cancel_and_wait
from .._sched import ForkSlot, PhasedJob
from .._workers.threads.local import LocalWorker


async def run_fork(job: Any, abandon: bool) -> Any:
    """Return the job's `outcome`. It is `submit_and_wait`, unrolled."""
    outbox = job.sink
    waiter = job.receipt = StoppingWaiter(loop=outbox.loop)
    waiter.job = job
    try:
        if job.rings_natively:
            outbox.watched = job
        if in_cancelled_scope(outbox.loop):
            await raise_if_cancelled()
        outbox.scheduler.submit_fork(job)
        await waiter
    except BaseException as error:
        await cancel_and_wait(job, outbox, abandon or type(error) is GeneratorExit)
        raise
    finally:
        waiter.job = None
        if outbox.watched is job:
            outbox.watched = None
    outcome = job.outcome
    job.release()
    if job.error is not None:
        outcome = None  # The traceback holds this frame.
        raise job.take_error()
    return outcome


class PieceRunner:
    def run(self, slot: ForkSlot, worker: LocalWorker) -> int:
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
    rings_natively = False
    run = run_fork

    def run_piece(self, context: Context, phase: int, index: int) -> None:
        raise NotImplementedError

    def on_error(self, phase: int, index: int, error: BaseException, worker: LocalWorker) -> bool:
        """Return whether the job goes on."""
        raise NotImplementedError
