"""What an answer may cost. Work is counted, never timed, so a verdict is the same on every machine."""

MAX_CHARACTERS = 2000
MAX_DEPTH = 32
MAX_WORDS = 4
MAX_EXACT_BITS = 2**16  # of a numerator or denominator: about 19,700 digits
MAX_PRECISION_BITS = 2**14
MAX_WORK = 30_000  # a unit is on the order of a microsecond
MAX_WORK_ON_CELLS = 10_000  # version 2 adds this much


class Unsupported(Exception):
    """The text is outside the language, has two readings or no value, or is past a limit. The message says which."""


class Budget:
    """The work left for one verdict. It is spent before the work is done."""

    def __init__(self, on_cells: bool) -> None:
        self._left = MAX_WORK + MAX_WORK_ON_CELLS * on_cells

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise Unsupported("it takes too much work to check")

    def spend_on_products(self, count: int, bits: int) -> None:
        """Pays for `count` long multiplications of integers of this size."""
        self.spend(count + count * bits * bits // 1_500_000)
