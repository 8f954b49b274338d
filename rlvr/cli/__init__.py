"""The command line, which is the only part that knows Hydra."""
