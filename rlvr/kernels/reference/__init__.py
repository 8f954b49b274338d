"""Plain torch, which every faster kernel is checked against."""
