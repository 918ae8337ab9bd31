"""The way back from the workers to asyncio."""
