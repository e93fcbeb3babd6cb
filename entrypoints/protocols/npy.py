"""Arrays in JSON."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray


def encoded_array(array: NDArray[Any]) -> str:
    """Returns a .npy file in base64."""
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()
