"""Wait for a job on one of the pool's own workers, by running its chunks there.

They run under the waiting chunk's grant, as if it had called their function itself. But they have
their own hooks and scratch space, since its are still in use.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable

from ..._clock import perf_counter
from ..._sched import Job, NestedPermit
from ..functions.current import this_thread
from .local import Companion, LocalWorker

SPARE_FRAMES = 50


class NestedWorker(LocalWorker):
    is_ready = True

    def __init__(self, outer: LocalWorker, job: Job, wake: Callable[[], object]) -> None:
        self._guest = NestedPermit(outer.permit, job)
        self._guest.wake = wake
        super().__init__(outer.shared, self._guest, outer.pin, outer.name)
        self._guest.on_cancel = self.on_job_cancelled
        self.grant, self.launched = outer.grant, outer.launched
        self._outer, self._job = outer, job
        self._outer_job = None if outer.current is None else outer.current.job

    @property
    def companion(self) -> Companion | None:
        return self._outer.companion

    @companion.setter
    def companion(self, companion: Companion | None) -> None:
        self._outer.companion = companion

    def is_in_call(self) -> bool:
        return self.current is not None or self._outer.is_in_call()

    def after_import(self) -> None:
        self._outer.after_import()

    def run(self, sleep: Callable[[], object], pass_on_news: Callable[[], object]) -> None:
        """Return when the job has finished. ``sleep`` ends at a delivery, or at ``wake``."""
        require_frames(SPARE_FRAMES)
        outer, guest, scheduler = self._outer, self._guest, self.shared.scheduler
        scheduler.submit_nested(guest)
        this_thread.worker, outer.cancel_nested = self, self._cancel_with_outer
        try:
            # The outer job may have been cancelled before `cancel_nested` was set, and nobody would
            # call that again.
            self._cancel_with_outer()
            while not guest.retired:
                if guest.slot is not None:
                    self._run_chunk()
                elif self._job.finished:
                    scheduler.dismiss(guest)
                else:
                    sleep()
                pass_on_news()
        finally:
            this_thread.worker, outer.cancel_nested = outer, None
            guest.job = guest.on_cancel = None  # type: ignore[assignment]

    def _run_chunk(self) -> None:
        slot = self.current = self._guest.slot
        began = perf_counter()
        try:
            items = slot.runner.run(slot, self)
        except BaseException as error:
            self.fail(slot.job, error)
            items = 1
        self.current = None
        self.drop_hooks()
        self.announce_end(began, items)
        self.shared.scheduler.finish_guest_chunk(self._guest, items)

    def _cancel_with_outer(self) -> None:
        if self._outer.is_cancelled(self._outer_job):
            error = concurrent.futures.CancelledError("the call that made this one was cancelled.")
            self.shared.scheduler.cancel(self._job, error)


def require_frames(count: int) -> None:
    """Endless nesting must raise RecursionError here, and not in the middle of the scheduler."""
    if count:
        require_frames(count - 1)
