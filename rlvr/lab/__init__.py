"""The reward lab: a tiny model and two toy tasks. It reaches the trainer as a user does."""
