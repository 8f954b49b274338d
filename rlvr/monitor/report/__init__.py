"""What people read of a run: the report page, its plots, and rollouts."""
