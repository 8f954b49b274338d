"""Which settings won: runs and evaluations are read, grouped by their settings, and ranked."""
