"""What a user can choose about a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass

CHATS = "chats"  # as a text: the model's own answers


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    limit: int | None = None
    shots: int | None = None
    same_examples: bool = False
    chat: bool = False
    answer_tokens: int = 256


@dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    """docs/comparing.md describes each field."""

    text: Sequence[str] = (CHATS,)
    tokens: int = 8000
    window: int = 250
    columns: Sequence[str] = ()
    split: str = "test"
    tasks: Sequence[str] = ()
    stock: bool = False

    def __post_init__(self) -> None:
        least = {"window": 1, "tokens": 2 * self.window, "limit": 1, "shots": 0, "answer_tokens": 1}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {bound}, not {value}")
        for name in () if self.tasks else vars(TaskSettings()):
            if getattr(self, name) != getattr(TaskSettings, name):
                raise ValueError(f"--{name.replace('_', '-')} is for --tasks, and none were given")
