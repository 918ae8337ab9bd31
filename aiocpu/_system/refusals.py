"""Reasons why `set_mask` may never work in this process. They are its host's choice."""

FILTERED = "a seccomp filter may forbid it"
GREEN = "the workers are green threads, as under gevent, and share one thread with the program"

BY_THE_HOST = (FILTERED, GREEN)
