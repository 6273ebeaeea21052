"""Which stored pixels each axis of the result comes from. These are addresses, and no pixels."""

from typing import NamedTuple

import numpy as np

from npu.isa.dtypes import Array
from npu.tasks.images.settings import Filter, ImageSettings, Size

# How far each filter reaches to either side, in pixels of the coarser image.
SUPPORT = {Filter.NEAREST: 0, Filter.BILINEAR: 1, Filter.BICUBIC: 2, Filter.LANCZOS: 3}
# By EXIF orientation: whether the upright image's rows, and its columns, are stored backwards.
_BACKWARDS = {2: (0, 1), 3: (1, 1), 4: (1, 0), 6: (0, 1), 7: (1, 1), 8: (1, 0)}
_FIRST_TRANSPOSED = 5


class Axis(NamedTuple):
    """An axis of the upright image: its `length` is `resized`, and then `cropped` about its centre.

    It is axis `stored` of the file's pixels. A crop that is the longer is padded with black.
    """

    stored: int
    is_backwards: bool
    is_vertical: bool
    length: int
    resized: int
    cropped: int

    def positions(self, count: int) -> Array:
        """Those of the crop on the resized axis. There are `count`, which may be more."""
        return (self.resized - self.cropped) // 2 + np.arange(count)

    def nearest(self, count: int) -> Array:
        """The pixel that each of the `positions` copies, or -1.

        Pillow adds up its steps, and their rounding decides a tie between two pixels.
        """
        positions, step = self.positions(count), self.length / self.resized
        steps = np.full(min(positions[-1] + 1, self.resized), step)
        steps[0] = step / 2
        is_inside = (positions >= 0) & (positions < self.resized)
        return np.where(is_inside, np.cumsum(steps).take(positions, mode="clip").astype(int), -1)

    def span(self, count: int, kind: Filter) -> int:
        """The most pixels that so many neighbouring outputs read."""
        scale = self.length / self.resized
        return min(int((count - 1) * scale + 2 * SUPPORT[kind] * max(scale, 1)) + 3, self.length)


def axes_of(stored: Size, orientation: int, settings: ImageSettings) -> tuple[Axis, Axis]:
    """In the order in which Pillow 13 resizes them. It rounds to bytes in between."""
    is_transposed = orientation >= _FIRST_TRANSPOSED
    upright = Size(*reversed(stored)) if is_transposed else stored
    resized, backwards = _resized(upright, settings.resize), _BACKWARDS.get(orientation, (0, 0))
    vertical, horizontal = (
        Axis(n ^ is_transposed, bool(backwards[n]), n == 0, upright[n], resized[n], crop)
        for n, crop in enumerate(settings.crop)
    )
    is_tall = upright.height - resized.height > max(2 * (upright.width - resized.width), 0)
    return (vertical, horizontal) if is_tall else (horizontal, vertical)


def _resized(size: Size, resize: Size | int | None) -> Size:
    if not isinstance(resize, int):
        return resize or size
    longer = int(resize * max(size) / min(size))
    return Size(longer, resize) if size.width <= size.height else Size(resize, longer)
