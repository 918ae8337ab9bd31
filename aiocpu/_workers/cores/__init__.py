"""Putting a thread and its libraries on a chunk's cores, and leaving nothing there afterwards."""
