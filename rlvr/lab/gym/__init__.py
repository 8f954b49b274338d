"""The bug-fix gym. A policy only chooses among fixed edits, so no code that a model wrote is ever run."""
