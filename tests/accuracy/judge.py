"""Compiles each form of a program, and holds its results to those of `jax.jit`."""

import zlib
from typing import NamedTuple

import jax
import numpy as np

from egraph_xla.language import library
from egraph_xla.lowering.runtime import Executable, to_device
from egraph_xla.mlir import xla
from tests.accuracy import feeds
from tests.accuracy.forcing import forced_forms
from tests.accuracy.programs import PROGRAMS
from tests.native.forcing import PROCESSORS, compiled
from tests.support import lower, optimize, used_rules

ALLOWED_RATIO = 10
_EPSILON, _SMALLEST = (float(x) for x in (np.finfo(np.float32).eps, np.finfo(np.float32).tiny))
_RIGHT = 1e-3  # the relative error within which an element of `jax.jit`'s counts as right
_EXACT_RULES = {rule.name for rule in library.select("exact")}
_AS_WRITTEN = {"xla_disable_hlo_passes": "algsimp", "xla_allow_excess_precision": False}


class Size(NamedTuple):
    axes: dict
    draws: int
    mixtures: int


FULL = Size({"L": 2_000_000, "P": 200_003, "M": 512}, draws=60, mixtures=6)
QUICK = Size({"L": 200_000, "P": 50_021, "M": 64}, draws=6, mixtures=0)


class Verdict(NamedTuple):
    faults: list
    rules: set
    comparisons: int
    worst_ratio: float


def judge(name, size, seed=0, in_kernels=False, **options):
    """`in_kernels`, only the input and the chosen form run, with every op that can in a kernel of each width."""
    program, random = PROGRAMS[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    shapes = [tuple(size.axes.get(axis) or int(axis) for axis in shape.split(",")) for shape in program.shapes.split()]
    source = lower(program.function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    device = jax.devices()[0]
    options |= {"target": device.platform}
    forms = {source.as_text(): {"native"}} if in_kernels else forced_forms(source, random, size.mixtures, **options)
    chosen = optimize(source, strict=True, **options)
    forms.setdefault(chosen.stablehlo, set()).update(used_rules(chosen.report))
    ours = [(text, compiled(text, own, as_under_jit=True)) for text in forms for own in PROCESSORS * in_kernels]
    ours = ours or [(text, Executable(text, device)) for text in forms]
    plain = Executable(source.as_text(), device)
    faults, ratios, oracle = {}, [], _oracle(program.function, source)
    for feed in program.feeds:
        for _ in range(size.draws * feeds.DRAWS[feed] if feed in feeds.DRAWS else 1):
            arrays = feed(shapes, random)
            arguments = to_device([*map(np.array, xla.constants_of(source)), *arrays], device)
            theirs, truths = plain.results(arguments), oracle(arrays)
            if feed is feeds.physical and not all(np.isfinite(result).all() for result in theirs):
                continue  # the program as written overflows at these magnitudes
            for text, executable in ours:
                if feed is feeds.with_offsets and forms[text] <= {*_EXACT_RULES, "native"}:
                    continue  # it differs only in the order within a sum, which the specification leaves to chance
                for truth, their, our in zip(truths, theirs, executable.results(arguments), strict=True):
                    fault, ratio = compare(truth, their, our)
                    ratios.append(ratio)
                    if fault:
                        sizes = " ".join(f"{abs(array).max():.0e}" for array in arrays)
                        faults.setdefault(text, f"{name}, {feed.__name__} ({sizes}): {fault}, by {sorted(forms[text])}")
    return Verdict(list(faults.values()), set().union(*forms.values()), len(ratios), max(ratios))


def _oracle(function, source):
    """Values come from float64. Decisions come from f32, with every rounding that the program wrote."""
    if all(result.dtype.kind in "biu" for result in jax.tree.leaves(source.out_info)):
        as_written = jax.jit(function, compiler_options=_AS_WRITTEN)
        return lambda arrays: [np.asarray(result) for result in jax.tree.leaves(as_written(*arrays))]
    in_float64 = jax.jit(function)

    def compute(arrays):
        with jax.enable_x64():
            return [np.asarray(result) for result in jax.tree.leaves(in_float64(*(x.astype(float) for x in arrays)))]

    return compute


@np.errstate(all="ignore")
def compare(truth, theirs, ours):
    """What is wrong with `ours` where `theirs` is right, if anything, and the ratio of the two errors."""
    if truth.dtype.kind in "biu":
        # Where `jax.jit` decides wrongly at all, which elements it misses is a matter of the last bit.
        their_misses, our_misses = (theirs != truth).sum(), (ours != truth).sum()
        return f"{our_misses} wrong decisions against {their_misses}" if our_misses > 2 * their_misses else "", 1.0
    if (lost := np.isinf(truth) & (theirs == truth) & np.isnan(ours)).any():
        return f"{lost.sum()} new NaN", 1.0
    # An element beyond the range of f32, or one that `jax.jit` loses too, has no right value to keep.
    in_reach = np.isfinite(theirs) & np.isfinite(truth) & ((abs(truth) > _SMALLEST / _EPSILON) | (truth == 0))
    truth, theirs, ours = (np.asarray(x, float)[in_reach] for x in (truth, theirs, ours))
    # Where float64 has only its own rounding to show and `jax.jit` has zero, zero is the truth.
    truth = np.where((theirs == 0) & (abs(truth) < 1e-14 * abs(truth).max(initial=0)), 0, truth)
    for kind, new in (
        ("NaN or infinities", ~np.isfinite(ours) & ((theirs != 0) | (truth == 0))),
        ("zeros", (ours == 0) & (abs(theirs - truth) < _RIGHT * abs(truth))),
    ):
        if new.any():
            return f"{new.sum()} new {kind}", 1.0
    if not np.isfinite(ours).all():
        return "", 1.0
    if not truth.any():
        return "" if theirs.any() or not ours.any() else "a lost zero", 1.0
    # An element that is small because its terms cancel is judged against a typical one.
    scale = np.maximum(abs(truth), np.median(abs(truth[truth != 0])))
    their_error, our_error = ((abs(x - truth) / scale).max() for x in (theirs, ours))
    ratio = our_error / max(their_error, _EPSILON)
    return f"error {our_error:.1e} against {their_error:.1e}" if ratio > ALLOWED_RATIO else "", ratio
