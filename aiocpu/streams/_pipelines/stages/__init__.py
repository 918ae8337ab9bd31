"""The stages of a running pipeline. Each is a task that reads one channel and writes another."""
