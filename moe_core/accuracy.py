"""The accuracy contract, as a measurement against the reference."""

import numpy as np

TOLERANCES = {"bfloat16": 1e-2, "float16": 4e-3, "float32": 2e-5}
"""The largest `compute_row_error` allowed for activations of each dtype."""


def compute_row_error(
    actual: np.ndarray, expected: np.ndarray, scale: np.ndarray | None = None
) -> float:
    """Returns the maximum L2 error of a row, relative to the norm of that row of `scale`.

    For a sum, `scale` is the sum of its terms' magnitudes, since terms can cancel. A row whose
    scale is zero must be exact, and a NaN gives an infinite error.
    """
    error = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    norm = np.linalg.norm(expected if scale is None else scale, axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = np.where(error == 0, 0, error / norm)
    return float(np.max(np.nan_to_num(relative, nan=np.inf, posinf=np.inf), initial=0))
