"""Asks XLA whether its simplifier merges exponentials and constants. 0.10.2 does, and 0.12.2 does not."""

from functools import cache

import numpy as np

from egraph_xla.lowering.runtime import Executable, device_for, to_device

_ROUND_TRIP = """
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %large = stablehlo.exponential %x : tensor<f32>
  %back = stablehlo.log %large : tensor<f32>
  return %back : tensor<f32>
}
"""


@cache
def xla_merges() -> bool:
    device = device_for("cpu")
    (found,) = Executable(_ROUND_TRIP, device).results(to_device([np.array(100, np.float32)], device))
    return bool(np.isfinite(found))
