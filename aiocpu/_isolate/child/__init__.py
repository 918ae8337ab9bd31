"""What runs only in a companion: answering requests, and running their items."""
