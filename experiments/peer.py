"""Enzyme-JAX, which the figures are compared with."""

import subprocess
import sys
from importlib.util import find_spec

NAME = "Enzyme-JAX"
IS_INSTALLED = find_spec("enzyme_ad") is not None

# In a process of its own, since it loads a second copy of MLIR and can abort.
_SCRIPT = """
import sys
from enzyme_ad.jax import enzyme_call, full_optimization_pass_pipeline
passes = full_optimization_pass_pipeline() + ",tensor-empty-raise,drop-unsupported-attributes"
entry, text = enzyme_call.run_pass_pipeline([], sys.stdin.read(), passes)
print(text.replace(f"private @{entry}(", "public @main("))
"""


def optimized(stablehlo: str) -> str:
    return subprocess.check_output([sys.executable, "-c", _SCRIPT], input=stablehlo, text=True, timeout=300)
