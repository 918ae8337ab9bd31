"""Read a Linux machine from its proc and sys folders."""
