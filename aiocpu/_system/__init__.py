"""What the OS and native libraries let us set."""
