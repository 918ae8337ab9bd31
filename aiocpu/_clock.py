"""The clocks that aiocpu schedules by, out of the reach of tools that fake the time.

freezegun replaces `time.perf_counter` and its kin in every module that has imported them. An alarm
that was set under such a clock would be due years from now once the real one is back. It knows
those functions by their identity, so these come from a second, private instance of the module.
"""

import importlib.util
import time
from collections.abc import Callable

assert time.__spec__ is not None
_time = importlib.util.module_from_spec(time.__spec__)

monotonic: Callable[[], float] = _time.monotonic
perf_counter: Callable[[], float] = _time.perf_counter
perf_counter_ns: Callable[[], int] = _time.perf_counter_ns
process_time: Callable[[], float] = _time.process_time
thread_time: Callable[[], float] = _time.thread_time
