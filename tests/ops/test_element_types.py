import itertools

import numpy as np
import pytest

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_inexact, preserves_values
from tests.support import ops, optimize, run


def hard_values(name):
    dtype = DTYPES[name]
    if name == "pred":
        return np.array([False, True])
    if dtype.bits <= 16:
        return np.arange(1 << dtype.bits).astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy)
    if not is_inexact(name):
        low, high = integer_range(name)
        return np.array([low, low + 1, 0, high - 1, high], dtype.numpy)
    info = float_info(name)
    real = np.array([info.max, info.smallest_subnormal, 1 + info.eps, -0.0, np.inf, np.nan], dtype.numpy)
    return np.append(real, dtype.numpy.type(1j)) if dtype.kind == "complex" else real


def exactly(array):
    """As Python numbers, which compare across types without rounding."""
    return [x if x == x and str(x) not in ("-0.0", "(-0+0j)") else "nan" if x != x else "-0" for x in array.tolist()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", DTYPES)
def test_preserves_values_agrees_with_trying_the_values(source):
    values = hard_values(source)
    native = (
        values.astype(np.float64)
        if DTYPES[source].kind == "float"
        else values.astype(int)
        if DTYPES[source].bits < 8
        else values
    )
    for target in DTYPES.values():
        assert preserves_values(source, target.name) == (exactly(native.astype(target.numpy)) == exactly(native)), (
            target.name
        )


def round_trips(pairs, keep_middle):
    tensor = {name: f"tensor<4x{dtype.mlir}>" for name, dtype in DTYPES.items()}
    arguments = ", ".join(f"%x{n}: {tensor[a]}" for n, (a, _) in enumerate(pairs))
    body = "".join(
        f"%m{n} = stablehlo.convert %x{n} : ({tensor[a]}) -> {tensor[b]}\n%y{n} = stablehlo.convert %m{n} : ({tensor[b]}) -> {tensor[a]}\n"
        for n, (a, b) in enumerate(pairs)
    )
    results = [(f"%y{n}", tensor[a]) for n, (a, _) in enumerate(pairs)]
    results += [(f"%m{n}", tensor[b]) for n, (_, b) in enumerate(pairs) if keep_middle]
    names, types = (", ".join(column) for column in zip(*results, strict=True))
    return f"func.func @main({arguments}) -> ({types}) {{\n{body}return {names} : {types} }}"


@pytest.mark.parametrize("keep_middle", [False, True])
def test_a_round_trip_goes_exactly_when_the_middle_type_holds_every_value(keep_middle):
    pairs = list(itertools.permutations(DTYPES, 2))
    text = optimize(round_trips(pairs, keep_middle), numerics="exact", strict=True).stablehlo
    returned = text.split("return ")[1].split(" :")[0].split(", ")
    gone = {pair for n, pair in enumerate(pairs) if returned[n] == f"%arg{n}"}
    assert gone == {pair for pair in pairs if preserves_values(*pair)}
    assert {("u8", "f16"), ("s16", "f32")} <= gone
    assert not {("f16", "bf16"), ("s32", "f32")} & gone


@pytest.mark.parametrize(("whole", "real"), [("s32", "f32"), ("s64", "f64")])
def test_bitcasts_agree_with_numpy_views(whole, real):
    a, b, parts = DTYPES[whole], DTYPES[real], DTYPES[whole].bits // 8
    text = f"""func.func @main(%x: tensor<2x3x{a.mlir}>) -> (tensor<3x2x{b.mlir}>, tensor<2x3x{a.mlir}>) {{
      %0 = stablehlo.bitcast_convert %x : (tensor<2x3x{a.mlir}>) -> tensor<2x3x{parts}xui8>
      %1 = stablehlo.bitcast_convert %0 : (tensor<2x3x{parts}xui8>) -> tensor<2x3x{b.mlir}>
      %2 = stablehlo.transpose %1, dims = [1, 0] : (tensor<2x3x{b.mlir}>) -> tensor<3x2x{b.mlir}>
      %3 = stablehlo.bitcast_convert %2 : (tensor<3x2x{b.mlir}>) -> tensor<3x2x{a.mlir}>
      %4 = stablehlo.transpose %3, dims = [1, 0] : (tensor<3x2x{a.mlir}>) -> tensor<2x3x{a.mlir}>
      return %2, %4 : tensor<3x2x{b.mlir}>, tensor<2x3x{a.mlir}> }}"""
    result = optimize(text, numerics="exact", strict=True)
    assert ops(result.stablehlo) == {"bitcast_convert": 1, "transpose": 1}
    x = np.array([[1.5, -0.0, np.inf], [-2, 1e30, 3]], b.numpy).view(a.numpy)
    as_float, back = run(result.stablehlo, x)
    assert as_float.tobytes() == x.view(b.numpy).T.tobytes()
    np.testing.assert_array_equal(back, x)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("count", [1, 3, 200])
def test_constants_keep_their_bits(name, count):
    values = np.resize(hard_values(name)[::-1], count)
    elements = str(values.tolist()).lower() if name == "pred" else f'"0x{values.tobytes().hex()}"'
    type = f"tensor<{count}x{DTYPES[name].mlir}>"
    text = f"func.func @main() -> {type} {{ %0 = stablehlo.constant dense<{elements}> : {type}\n return %0 : {type} }}"
    assert run(optimize(text, strict=True).stablehlo)[0].tobytes() == run(text)[0].tobytes()
