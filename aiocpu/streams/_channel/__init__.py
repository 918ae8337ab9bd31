"""The channel, which carries items to a loop. Begin with `channel.py`, which has the protocol.

`Producer` and `TaskProducer` are channels that a user's function fills, from a thread or a task.
`Reader` is the iterator that a consumer is given, and `listener.py` is how a thread wakes it.
`scale.py` bounds a channel in bytes.
"""
