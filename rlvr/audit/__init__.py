"""`rlvr audit`: a run folder, checked against itself."""
