"""Each module turns one kind of arguments into a job."""
