"""Where a run's results go: its folder, its checkpoints, the terminal and W&B."""
