"""What users can see of a pool: stats, observers and traces."""
