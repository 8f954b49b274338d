"""From problems to scored groups. Training, evaluation and the probe all go through here."""
