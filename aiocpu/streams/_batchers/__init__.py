"""Batchers, which gather single items from many callers into one call.

`batcher` is the block and its callers. Each item becomes a `ticket`, and waits in the
`waiting_room` of its priority. `backlog` says whose turn it is, `gathering` says when to stop
waiting for more, and `driver` acts on both: it starts each `batch`, and answers its callers.
"""
