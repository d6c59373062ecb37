"""Which of a model's tensors must be replaced before it may answer again."""

from collections.abc import Set


class Ledger:
    def __init__(self) -> None:
        self.suspect: set[str] = set()  # a reload that failed may have written them
        self.discarded: set[str] = set()  # by sleep at level 2
        self.failed = False  # a reload has, since the model was last whole
        self.recent: set[str] = set()  # replaced during the engine's last call, which another rank may fail
        self.changes = 0  # counts the times that new weights took effect

    @property
    def missing(self) -> set[str]:
        return self.suspect | self.discarded

    def commit(self, replaced: Set[str], complete: bool) -> None:
        """A `complete` source has all that a first load needs, so the model derives any other tensor."""
        self.suspect -= replaced
        self.discarded = set() if complete else self.discarded - replaced
        self.failed &= bool(self.missing)
        self.recent |= replaced
        self.changes += 1

    def fail(self, written: Set[str]) -> None:
        self.suspect |= written
        self.failed = bool(self.missing)
