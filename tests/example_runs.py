"""Start the examples as their readers would."""

import contextlib
import os
import subprocess
import sys
import time

from .support import CHILD_ENV, PATIENCE, PROJECT, child, free_port

EXAMPLES = PROJECT / "examples"


def python(*args, **options):
    return subprocess.run(
        [sys.executable, *args],
        cwd=EXAMPLES,
        capture_output=True,
        text=True,
        env=os.environ | CHILD_ENV,
        **options,
    )


@contextlib.contextmanager
def serving(script, *args):
    import httpx

    port = free_port()
    with child([sys.executable, EXAMPLES / script, "--port", str(port), *args]) as process:
        assert any("running on" in line for line in process.stderr)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=4 * PATIENCE, trust_env=False
        ) as client:
            yield client
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1]
        assert "Traceback" not in log, log


def wait_for_stats(server, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition(stats := server.get("/stats").json()):
        assert time.monotonic() < deadline
    return stats
