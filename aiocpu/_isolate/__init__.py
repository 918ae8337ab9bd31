"""Companion processes, as runners. README.md has the protocol, and a line on each module.

Only `terms`, `sharing` and `mapped_files` can be imported without cloudpickle.
"""
