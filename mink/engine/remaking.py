"""Features that the backward pass makes again, because that is cheap and what they are made of is kept anyway."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Remake(NamedTuple):
    """`make(*sources)` gives the features bit for bit, and with their gradients if those are enabled."""

    make: Callable[..., Tensor]
    sources: tuple[Tensor, ...]

    @classmethod
    def keeping(cls, features: Tensor) -> "Remake":
        return cls(_itself, (features,))

    @classmethod
    def joining(cls, join: Callable[..., Tensor], parts: list["Remake"]) -> "Remake":
        """For `join` of what each of `parts` makes."""
        # Only these, since a function that held the parts would keep their sources past the backward pass.
        steps = [(part.make, len(part.sources)) for part in parts]

        def make(*sources: Tensor) -> Tensor:
            left = iter(sources)
            return join(*(own(*(next(left) for _ in range(count))) for own, count in steps))

        return cls(make, tuple(source for part in parts for source in part.sources))


def _itself(features: Tensor) -> Tensor:
    return features
