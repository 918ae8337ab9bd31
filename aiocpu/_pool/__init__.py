"""Workers, the one scheduler, and the jobs that it runs. See docs/architecture.md."""
