"""What a thread tells the OS about its work, where the OS has classes for that."""

import enum


class Quality(enum.Enum):
    FAST = enum.auto()  # HighQoS on Windows, "user-initiated" on macOS
    USUAL = enum.auto()  # as a thread begins
    FRUGAL = enum.auto()  # EcoQoS, and "utility"
