"""Type aliases shared by every layer of the package."""

import math
from typing import Annotated, Any

from numpy.typing import NDArray
from pydantic import BeforeValidator

type Array = NDArray[Any]
type Feed = dict[str, Array]
type Shapes = dict[str, tuple[int, ...]]

# JSON writes null for a number that is not finite. These types read null back as such a number.
Drop = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]
Measure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
