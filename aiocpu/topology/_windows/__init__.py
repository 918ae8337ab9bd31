"""Read a Windows machine: `calls` asks the system, and the rest is pure."""
