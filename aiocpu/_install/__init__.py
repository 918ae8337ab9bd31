"""Send a loop's own offloading, and anyio's, to a runtime."""
