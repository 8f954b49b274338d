"""The code verifier. The model's program runs in a sandbox, and the tests and their values stay out of it."""
