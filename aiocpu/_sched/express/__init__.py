"""Short cuts past the queues, for the common case in which there is nothing to decide."""
