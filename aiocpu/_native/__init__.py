"""What native libraries let us size."""
