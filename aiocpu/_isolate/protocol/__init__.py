"""What a worker and its companion tell each other. Both sides use these modules."""
