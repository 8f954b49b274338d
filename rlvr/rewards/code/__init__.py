"""The code verifier. The model's program is called in a sandbox, and what it returns is compared outside."""
