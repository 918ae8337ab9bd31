"""Read a Mac: `calls` asks the system, and the rest is pure."""
