"""Companion processes, as runners. README.md has the protocol, and a line on each module.

Only `terms`, and `sharing` with what it imports, can be imported without cloudpickle.
"""
