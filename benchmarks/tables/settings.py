"""What the command line says of every table."""

from typing import NamedTuple


class Settings(NamedTuple):
    """Without `rounds`, each table has its own number."""

    rounds: int | None = None
    match: str = ""
    torch_compile: bool = True

    def selects(self, row: str) -> bool:
        """Whether to measure the row of this name."""
        return self.match in row
