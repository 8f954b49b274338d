"""A run on the disk: its folder and checkpoints, how it is named, and how it stops and resumes."""
