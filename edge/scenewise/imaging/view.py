"""`View`: the rotation and the region of interest that are applied to a frame before inference."""

from dataclasses import dataclass

from scenewise.errors import ScenewiseError

Region = tuple[float, float, float, float]  # left, top, right and bottom, from 0 to 1
FULL_REGION: Region = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class View:
    """Rotate the frame clockwise by `rotate` degrees, then crop the upright image to `region`.

    `region` is (left, top, right, bottom) in fractions, so it is valid at any resolution.
    """

    rotate: int = 0
    region: Region = FULL_REGION

    def __post_init__(self) -> None:
        if self.rotate not in (0, 90, 180, 270):
            raise ScenewiseError(f"Cannot rotate by {self.rotate!r}. Use 0, 90, 180 or 270.")
        try:
            left, top, right, bottom = map(float, self.region)
            is_valid = 0 <= left < right <= 1 and 0 <= top < bottom <= 1
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ScenewiseError(
                f"The region {self.region!r} is not left,top,right,bottom in fractions of the "
                "image. For example, 0,0,1,0.8 removes the bottom fifth."
            )
        object.__setattr__(self, "rotate", int(self.rotate))
        object.__setattr__(self, "region", (left, top, right, bottom))

    def with_overrides(self, rotate: int | None = None, region: Region | None = None) -> "View":
        """Return this view with `rotate` and `region` replaced. None keeps the current value."""
        if rotate is None and region is None:
            return self
        rotate = self.rotate if rotate is None else rotate
        return View(rotate, self.region if region is None else region)

    def get_unrotated_region(self) -> Region:
        """Return `region` in the coordinates of the camera's frame, before the rotation."""
        left, top, right, bottom = self.region
        for _ in range(self.rotate // 90):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        return left, top, right, bottom
