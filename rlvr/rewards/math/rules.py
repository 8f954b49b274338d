"""What differs between the contracts that this one verifier serves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    version: int
    ordered: bool = False  # whether the order of a list counts
    crosses: bool = True  # whether a times sign between plain letters may be a cross product

    @property
    def both_readings(self) -> bool:
        """From version 2, where a reference has two readings, an answer must be right under both."""
        return self.version >= 2

    @property
    def every_cell(self) -> bool:
        """From version 2, formulas are compared between all their corners, wherever those lie."""
        return self.version >= 2

    @property
    def loose_choices(self) -> bool:
        """From version 2, `B)` and `Option B` are the choice B."""
        return self.version >= 2
