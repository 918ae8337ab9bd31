"""One of an actor's objects, where it lives: on its own thread, or in its own companion."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ..._checks import brief, is_generator, name_of


class Owned:
    """It is made and cleaned up in one context, so that a factory can reset what it has set."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._context = contextvars.copy_context()
        self._factory, self._exits = factory, contextlib.ExitStack()
        self.instance: Any = self._context.run(self._make)

    def _make(self) -> Any:
        made = self._factory()
        if isinstance(made, GeneratorType):
            for instance in made:
                self._exits.callback(self._finish, made)
                return instance
            raise RuntimeError(
                f"the factory {name_of(self._factory)} ended without yielding. Have it yield the "
                "object once, and clean up after that."
            )
        if isinstance(made, CoroutineType | AsyncGeneratorType):
            getattr(made, "close", int)()  # Else Python would also warn that it was never awaited.
            raise TypeError(
                f"the factory {name_of(self._factory)} returned {brief(made)}, and nothing would "
                "await that. Have it make the object without await."
            )
        is_decorated = is_generator(inspect.unwrap(getattr(self._factory, "func", self._factory)))
        if is_decorated and isinstance(made, contextlib.AbstractContextManager):
            return self._exits.enter_context(made)  # as by `contextlib.contextmanager`
        return made

    def _finish(self, generator: GeneratorType[Any, None, Any]) -> None:
        with contextlib.closing(generator):
            for _ in generator:
                raise RuntimeError(
                    f"the factory {name_of(self._factory)} yielded twice. Have it yield one "
                    "object; for several, pass copies=."
                )

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        result = fn(self.instance, *args)
        if type(result) is GeneratorType:
            result.close()
            raise TypeError(
                f"{name_of(fn)} returned a generator, which would use the actor's object from "
                "outside. Read it with `async with actor.stream(fn) as items`, or return a list."
            )
        return result

    def clean_up(self) -> None:
        self.instance = None
        self._context.run(self._exits.close)
