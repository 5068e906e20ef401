"""Generated answers, and what collects them token by token."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field


@dataclass
class Completion:
    """One generated answer."""

    token_ids: list[int] = field(default_factory=list)
    """With the stop token, if it has ended."""
    log_probs: list[float] = field(default_factory=list)
    """One for each token."""
    entropies: list[float] = field(default_factory=list)
    """Of the distribution that each token was drawn from."""
    has_ended: bool = False
    """False if the limit has cut it off."""

    @property
    def text_ids(self) -> list[int]:
        """Its tokens without the stop token."""
        return self.token_ids[:-1] if self.has_ended else self.token_ids


@dataclass(frozen=True)
class Stopping:
    """When answers end, and who hears of their tokens before that."""

    stop_ids: Collection[int]
    limit: int
    on_token: Callable[[int], None] | None = None
    """Gets each token of the text as it is drawn."""

    def extend(self, answers: Iterable[Completion], ids: Iterable[int], odds: Iterable[list[float]]) -> None:
        """Add a token, with its log-probability and its entropy, to each answer that has not ended."""
        for answer, id_, (log_prob, entropy) in zip(answers, ids, odds, strict=True):
            if answer.has_ended:
                continue
            answer.token_ids.append(id_)
            answer.log_probs.append(log_prob)
            answer.entropies.append(entropy)
            answer.has_ended = id_ in self.stop_ids
            if self.on_token and not answer.has_ended:
                self.on_token(id_)
