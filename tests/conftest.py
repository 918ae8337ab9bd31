import asyncio
import json
import tarfile
import threading

import pytest
from hypothesis import HealthCheck, settings

import aiocpu
from aiocpu._workers.monitor.readings import Readings

from .support import EXHAUSTIVE, IS_WINE, MACHINES, Gate, cores, loop_factories

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

if IS_WINE:
    # A thread wakes a loop by sending it a byte. Wine 8 answers "would block" while another
    # thread's send is finishing, and asyncio takes that to mean that a byte is still unread. If
    # it is not, the loop sleeps for ever. So there the senders take turns.
    _sending, _wake = threading.RLock(), asyncio.ProactorEventLoop._write_to_self

    def _wake_in_turn(loop):
        with _sending:
            _wake(loop)

    asyncio.ProactorEventLoop._write_to_self = _wake_in_turn


def pytest_asyncio_loop_factories(config, item):
    factories = loop_factories()
    if not EXHAUSTIVE:  # Only these folders' tests are about how work gets back to a loop.
        has_both = item.path.parent.name in ("runtime", "adopting")
        return factories if has_both else dict([factories.popitem()])
    if item.path.parent.name == "streams" and hasattr(asyncio, "eager_task_factory"):
        factories["eager"] = _new_eager_loop
    return factories


def _new_eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in ("MODE", "CPUS", "PIN", "NUM_THREADS"):
        monkeypatch.delenv(f"AIOCPU_{name}", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(autouse=True)
def _slow_to_see_deadlocks(request, monkeypatch):
    """On a busy machine a test may hold work behind a gate for over a second, and mean to."""
    if request.path.parent.name != "sched":  # Those tests have a clock of their own.
        monkeypatch.setattr("aiocpu._sched.rules.deadlocks.STUCK_SECONDS", 10.0)


@pytest.fixture
def pair():
    """Two real cores, as a uniform machine without a quota."""
    return aiocpu.Topology.synthetic(big=cores(2))


@pytest.fixture
def mixed(pair):
    """The same two, of which the second is little."""
    return pair.override(little=pair.allowed[1:])


@pytest.fixture
async def runtime(pair):
    async with aiocpu.Runtime(topology=pair) as runtime:
        yield runtime


@pytest.fixture
async def narrow(pair):
    """Every call has one core, and is held to it."""
    async with aiocpu.Runtime(topology=pair, pin="core", native_threads=1) as runtime:
        yield runtime


@pytest.fixture
async def solo():
    async with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        yield runtime


@pytest.fixture
async def duo(mixed):
    async with aiocpu.Runtime(topology=mixed) as runtime:
        yield runtime


@pytest.fixture
async def default():
    """A new default runtime, not yet started."""
    aiocpu.set_default_runtime(None)
    yield (runtime := aiocpu.default_runtime())
    aiocpu.set_default_runtime(None)
    await runtime.aclose()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def impatient(monkeypatch):
    """Chunks count as stuck long before they have slept for a second."""
    monkeypatch.setattr("aiocpu._sched.rules.deadlocks.STUCK_SECONDS", 0.03)


@pytest.fixture
def looks(monkeypatch):
    """What the monitors see from now on, look by look."""
    seen, look = [], Readings.look
    monkeypatch.setattr(Readings, "look", lambda *args: seen.append(new := look(*args)) or new)
    return seen


@pytest.fixture(scope="session")
def dumps(tmp_path_factory):
    """Each real machine's unpacked root and expected answers, by name."""
    if not MACHINES.is_dir():
        pytest.skip("needs the dumps of real machines; set AIOCPU_TEST_MACHINES to their folder")
    base = tmp_path_factory.mktemp("machines")
    expected = json.loads((MACHINES / "expected.json").read_text())
    options = {"filter": "fully_trusted"} if hasattr(tarfile, "tar_filter") else {}
    for name in expected:
        with tarfile.open(MACHINES / f"{name}.tar.gz") as archive:
            archive.extractall(base / name, **options)
    return {name: (base / name, answers) for name, answers in expected.items()}


@pytest.fixture(params=loop_factories().values(), ids=loop_factories().keys())
def new_loop(request):
    """For tests that start and stop loops themselves."""
    return request.param
