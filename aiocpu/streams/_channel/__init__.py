"""The channel, which carries items to a loop, with its writers and the iterator that reads it."""
