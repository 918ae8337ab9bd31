"""Read the topology off the loop."""

import os
import threading

from .._loop.waiting import running_loop, waiter_for
from .._system.locking import import_between_forks
from .._system.masks import widen_this_thread
from .._system.promise import Promise
from ..topology import Topology


async def probe(root: str | os.PathLike[str] = "/") -> Topology:
    """Return this machine, or the snapshot that is unpacked in ``root``, as `Topology.read` does.

    Every file is read in one pass on a thread of its own, so a busy default executor cannot
    delay it. If cancelled, that pass runs to its end unobserved.
    """
    running_loop()
    outcome: Promise[Topology] = Promise()

    def read() -> Topology:
        widen_this_thread()
        return read_blocking(root)

    # No daemon, so that its imports end before `ctrl_c.restore_exit_status`, which they would undo.
    thread = threading.Thread(target=outcome.fulfil, args=[read], name="aiocpu-probe", daemon=False)
    thread.start()
    await waiter_for(outcome)
    thread.join()
    return outcome.result()


def read_blocking(root: str | os.PathLike[str] = "/") -> Topology:
    import_between_forks("aiocpu.topology._reading")
    return Topology.read(root)


def read_again(topology: Topology) -> Topology:
    """A new probe with the same overrides, or ``topology`` itself if it is not of this machine."""
    if topology._replay is None:
        return topology
    fresh = read_blocking()
    for facts in topology._replay:
        if "little" in facts:
            facts = facts | {"little": [cpu for cpu in facts["little"] if cpu in fresh.cpus]}
        fresh = fresh.override(**facts)
    return fresh
