"""The options' values and defaults, apart from anything that is slow to import."""

import re

TIERS = ("exact", "standard", "fast")  # each includes those before it
TARGETS = ("cpu", "gpu")
MOMENTS = ("hot", "first-call")  # at which a program is optimized
TARGET_OF_PLATFORM = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "gpu": "gpu"}
FORMAT_OF_SUFFIX = {".mlir": "stablehlo", ".mlirbc": "bytecode", ".vhlo": "portable", ".hlo": "hlo", ".pb": "hlo-proto"}
# In `disable`, a file with a line, or one of Python or of a stored program. Any other name is a rule's.
SOURCE_LINE = re.compile(r"(?!.*\.egg:)(?P<file>.+(?=:\d+$)|.+\.(?:py|ipynb|mlir|hlo))(?::(?P<line>\d+))?")

TIME_LIMIT = 600.0
MEMORY_LIMIT = 8 << 30
TUNE_BUDGET = 60.0
