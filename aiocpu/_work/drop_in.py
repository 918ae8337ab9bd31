"""`to_thread`: a call that its runtime accepts at once, even while that is still starting."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from .._checks import require_sync
from .._loop.abandoned import ThreadCall, ThreadCallWaiter, abandon_like_asyncio
from .._loop.outbox import Outbox
from .._loop.scopes import in_cancelled_scope, raise_if_cancelled
from .._session.options import INHERITED
from .._session.session import Session


async def call_in_thread(session: Session, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    require_sync(fn)
    start = route = None
    if session.needs_start:
        await raise_if_cancelled()
        start = session.begin_start()
        outbox = start.outbox()
    else:
        route, outbox = session.modes.for_job(INHERITED), session.outbox()
        if in_cancelled_scope(outbox.loop):
            await raise_if_cancelled()
    waiter = ThreadCallWaiter(loop=outbox.loop)
    call = waiter.call = ThreadCall(fn, args, route, outbox, waiter)
    try:
        outbox.thread_calls[call] = None
        if start is None:
            outbox.scheduler.submit_call(call)
        else:  # Not by this task, which the end of the loop may cancel before then.
            start.then(partial(copy_context().run, _submit_once_started, session, call, outbox))
        await waiter
    except BaseException:
        abandon_like_asyncio(call, outbox)
        raise
    finally:
        outbox.thread_calls.pop(call, None)
        waiter.call = None
    if start is not None:
        await start.finish()
    if call.error is not None:
        call.release()
        raise call.take_error()
    return call.result


def _submit_once_started(session: Session, call: ThreadCall, outbox: Outbox) -> None:
    try:
        call.route = session.modes.for_job(INHERITED)
        call.queued_at = outbox.scheduler.clock()
        outbox.scheduler.submit(call)  # Unlike `submit_call`, it sees that a call was cancelled.
    except Exception as error:  # The start has failed, or the runtime refuses the call.
        call.error, call.finished = error, True
        call.sink.deliver(call.receipt)
