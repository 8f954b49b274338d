"""The reward lab: a tiny model and two toy tasks. They reach the trainer as a user's objects do."""

TINY = "tiny"
