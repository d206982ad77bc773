"""The array types that the packages pass to each other."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
