"""How sites agree on the size of their images."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, Field

from fedsift.data.image_column import MAX_SIDE
from fedsift.data.tables import Indices


class Sizes(BaseModel):
    """A site's commonest size, and whether it has any image in colour."""

    channels: Literal[1, 3]
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    count: int = Field(ge=1)

    @classmethod
    def of(cls, shapes: Indices) -> Self:
        (height, width), count = Counter(map(tuple, shapes[:, 1:].tolist())).most_common(1)[0]
        channels: Literal[1, 3] = 3 if shapes[:, 0].max() > 1 else 1
        return cls(channels=channels, height=height, width=width, count=count)


def common_shape(sites: Iterable[Sizes]) -> tuple[int, int, int]:
    votes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for sizes in sites:
        votes[sizes.height, sizes.width] += sizes.count
        channels = max(channels, sizes.channels)
    return channels, *votes.most_common(1)[0][0]
