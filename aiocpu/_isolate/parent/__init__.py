"""What runs in the parent: turning a job into requests, and watching over its companions."""
