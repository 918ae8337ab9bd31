"""The scheduler's lock, safe on a thread that signal handlers and finalizers can interrupt.

An operation changes state under the lock, and lists *effects* to be called after it: waking,
delivering, freeing. So no user code runs under the lock by the scheduler's own doing, and every
effect must be harmless to repeat.

Two things can still break in. Code that *re-enters* is turned away, and its caller defers it. An
exception, such as Ctrl-C's, leaves the state *torn*: whoever takes the lock next repairs it first,
and the effects are called again from another thread.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Final

Effects = list[Callable[[], object]]
Operation = Callable[[Any, Effects], Any]

REENTERED: Final = object()


class Guard:
    __slots__ = ("_post", "_repair", "casualties", "lock")

    def __init__(
        self,
        repair: Callable[[tuple[Any, ...], Effects], None],
        post: Callable[[Callable[[], object]], object],
    ) -> None:
        self._repair = repair
        self._post = post
        self.casualties: tuple[Any, ...] = ()  # the subjects of torn operations
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()  # for its record of the owner; it is never taken twice

    def is_held_here(self) -> bool:
        return self.lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def run(self, operation: Operation, subject: Any) -> Any:
        """Return ``operation(subject, effects)``, or REENTERED without having called it.

        CPython looks for signals on entering a function, after a call and on looping back. Each
        handler here has done what it must before any of those.
        """
        if self.is_held_here():
            return REENTERED
        effects: Effects = []
        try:
            try:
                self.lock.acquire()
                try:
                    if self.casualties:
                        self.repair(effects)
                    result = operation(subject, effects)
                except BaseException:
                    self.casualties += (subject,)
                    raise
            finally:
                try:  # noqa: SIM105
                    self.lock.release()
                except RuntimeError:  # The signal came while it waited for the lock.
                    pass
            for effect in effects:
                effect()
        except BaseException:
            self._post(functools.partial(self.repeat, effects))
            raise
        return result

    def repeat(self, earlier: Effects) -> None:
        """On another thread, after an exception: repair, and call its operation's effects again."""
        self.run(lambda _, effects: effects.extend(earlier), None)

    def repair(self, effects: Effects) -> None:
        """With the lock held."""
        # The casualties are jobs, whose finalizers must not run under the lock. A harmless method
        # of the tuple, as an effect, keeps them alive until after that.
        effects.append(self.casualties.__len__)
        self._repair(self.casualties, effects)
        self.casualties = ()
