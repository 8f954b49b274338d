"""What a run shows: metrics, statistics, trackers and the report."""
