"""Companion processes, as runners. README.md has the protocol, and a line on each module.

`import aiocpu` loads only `terms`. Most of the rest need cloudpickle or multiprocessing, so no
folder's ``__init__`` imports anything.
"""
