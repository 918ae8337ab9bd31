"""The threads that run chunks: a core's own worker, relief, nested jobs and streams."""
