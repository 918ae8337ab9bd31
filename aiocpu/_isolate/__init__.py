"""Companion processes, as runners. Importing any module here imports cloudpickle."""
