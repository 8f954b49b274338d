"""The command line. Hydra's config becomes frozen dataclasses here and nowhere else."""
