"""The threads that hold the scheduler's permits, and what they offer a running function."""
