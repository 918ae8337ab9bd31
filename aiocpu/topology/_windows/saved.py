"""The second file of a Windows snapshot, which holds what the processor records lack."""

import json

from .. import _typed
from .reader import Extras


def dump_extras(extras: Extras) -> bytes:
    stored = extras._asdict() | {"features": sorted(extras.features)}
    return f"{json.dumps(stored)}\n".encode()


def parse_extras(content: bytes) -> Extras:
    """Any key may be missing. Raise TypeError or ValueError for a value that is wrong."""
    stored = Extras()._asdict() | dict(_typed.mapping("its content", json.loads(content)))
    return Extras(
        allowed=_typed.ids("allowed", stored["allowed"]),
        quota=_typed.quota(stored["quota"]),
        memory=_typed.optional_count("memory", stored["memory"]),
        soc=_typed.optional_text("soc", stored["soc"]),
        features=_typed.features(stored["features"]),
    )
