"""For regression tests: one assertion, whose failure says why."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from egraph_xla.jitting.remaking import Remade
from egraph_xla.report import Report, change_line, summary


def assert_optimized(
    function: Callable[..., Any],
    /,
    *args: Any,
    fired: str | Iterable[str] = (),
    expected: Any = None,
    tolerance: float | None = None,
    **options: Any,
) -> Report:
    """Runs `function(*args)` under `jit`, and asserts that nothing fell back, each rule `fired`, and the results agree.

    They are held against `jax.jit`'s, or those `expected`. A float may differ by `tolerance` times the largest in its
    array, by default the square root of its type's epsilon. The options are `jit`'s, with `tune=False` unless given.
    """
    __tracebackhide__ = True
    remade = Remade.of(function, args, options)
    is_repeatable = "tune" in options or remade.options.get("lock")
    result, reports = remade.optimized(**{} if is_repeatable else {"tune": False})
    if not reports:
        raise AssertionError("nothing was optimized: EGRAPH_XLA_DISABLE is set, or jit is off")
    report = reports[-1]
    problems = [f"it fell back: {own.fallback}" for own in reports if own.fallback]
    for name in [fired] if isinstance(fired, str) else fired:
        problems += _why_not_fired(name, report)
    problems += _disagreements(result, remade.plain() if expected is None else expected, tolerance)
    if problems:
        raise AssertionError("\n".join([*problems, "", summary(report), *map(change_line, report.changes)]))
    return report


def _why_not_fired(name: str, report: Report) -> list[str]:
    rule = next((own for own in report.rules if own.name == name), None)
    if report.fallback or (rule and rule.status == "used") or any(name in own.rules for own in report.changes):
        return []
    verdicts = [f"{own.verdict} at {own.source}" for own in report.declined if name in own.rules]
    if rule and not verdicts:
        verdicts = [f"{rule.status}{rule.detail and '; '}{rule.detail}"]
    return [f"`{name}` did not fire: {'; '.join(verdicts) or 'it is unknown or off, or it found no place'}"]


def _disagreements(result: Any, expected: Any, tolerance: float | None) -> Iterator[str]:
    leaves, wanted = jax.tree.leaves_with_path(result), jax.tree.leaves(expected)
    if len(leaves) != len(wanted):
        yield f"there are {len(leaves)} results, and {len(wanted)} were expected"
        return
    for (path, own), other in zip(leaves, wanted, strict=True):
        if problem := _disagreement(_as_array(own), _as_array(other), tolerance):
            yield f"result{jax.tree_util.keystr(path)} {problem}"


def _as_array(leaf: Any) -> Any:
    is_a_key = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_a_key else leaf)


def _disagreement(got: Any, want: Any, tolerance: float | None) -> str:
    if got.shape != want.shape:
        return f"has the shape {got.shape}, and {want.shape} was expected"
    agree = got == want
    if jax.numpy.issubdtype(got.dtype, np.inexact):
        tolerance = float(jax.numpy.finfo(got.dtype).eps) ** 0.5 if tolerance is None else tolerance
        wide, wanted = got.astype(np.complex128), want.astype(np.complex128)
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
        agree = np.isclose(wide, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
    if agree.all():
        return ""
    first = tuple(map(int, np.argwhere(~agree)[0]))
    return f"differs in {(~agree).sum()} of {got.size} places; at {list(first)} it is {got[first]}, not {want[first]}"
