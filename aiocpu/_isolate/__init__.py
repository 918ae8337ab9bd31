"""Companion processes, as runners. README.md has the protocol, and a line on each module.

`import aiocpu` loads only `terms`, `sharing` and `kept`. The rest need cloudpickle or
multiprocessing.
"""
