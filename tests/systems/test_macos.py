"""All that lies above macOS's own calls. Only on a Mac are those real."""

from ..support import posix_only, run_script

pytestmark = posix_only


def on_a_mac(body, settings=""):
    """Warnings are errors there, as in every script."""
    return run_script(f"""
        from tests.systems.as_a_mac import DEFAULT, INITIATED, UTILITY, own_class
        import asyncio, threading, time, aiocpu

        async def main():
            m2 = aiocpu.Topology.synthetic(big="4-7", little="0-3")
            async with aiocpu.Runtime(topology=m2, {settings}) as runtime:
                {body.strip()}

        asyncio.run(main())
    """)


def test_a_mode_is_a_qos_class_and_low_priority_beats_it():
    on_a_mac("""
                for mode, priority, expected in (
                    ("high", None, INITIATED),
                    ("full", None, DEFAULT),
                    ("low", "normal", UTILITY),
                    ("no_bind", None, DEFAULT),
                    ("low", None, UTILITY),
                    ("full", "low", UTILITY),
                    ("high", "low", UTILITY),
                    ("rand_high", None, INITIATED),
                ):
                    with runtime.power(mode, priority=priority):
                        found = await runtime.parallel_map(own_class, range(99))
                        async with runtime.stream(map, own_class, range(3)) as items:
                            found += [item async for item in items]
                    assert set(found) == {expected}, (mode, priority, found)
    """)


def test_nothing_is_pinned_and_nothing_warns_of_that():
    body = """
                with runtime.power("high") as plan, runtime.confine():
                    pinned = await runtime.broadcast(lambda: aiocpu.current_worker().pinned)
                print(plan.pin, pinned, any("QoS" in note for note in plan.notes))
    """
    for settings in ("", "pin='core'"):
        assert on_a_mac(body, settings) == f"none {[False] * 4} True"


def test_a_blocked_worker_is_seen_to_sleep_but_not_one_that_waits_for_its_companion():
    body = """
                (permit, *_) = runtime._session.pool().scheduler.router.default.permits
                for isolate in (False, True):
                    call = asyncio.create_task(runtime.run(time.sleep, 0.6, isolate=isolate))
                    while not (call.done() or permit.present_sleep()):
                        await asyncio.sleep(0.05)
                    print(call.done())
                    await call
    """
    assert on_a_mac(body).split() == ["False", "True"]
