"""Powers of two that keep a regrouped product in range"""

from egraph_xla.ir import einsum
from egraph_xla.language.helpers.builders import Labels, arrange, convert, reduce_, widen
from egraph_xla.language.helpers.contractions import contract, contract_pair
from egraph_xla.language.helpers.factors import behind_views
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Term, make

_EXPONENT_BITS = 0x7F800000
_LEAST = 2.0**-126
# Enough to bring the sun's mass within reach, yet one huge element does not flush its ordinary neighbours.
_MOST = 2.0**90


@helper()
def scale_of(x: Term, labels: Labels, kept: Labels) -> tuple[Term, Labels]:
    """A power of two near the largest finite element, for each index of the `kept` labels; and its own labels."""
    real = make("Abs", x) if x.type.dtype == "c64" else widen(x)
    exponents = make("And", make("BitcastConvert", real, "s32"), _EXPONENT_BITS)
    finite = make("Select", make("Compare", exponents, _EXPONENT_BITS, "EQ"), 0, exponents)
    largest = reduce_(finite, "Maximum", einsum.positions(einsum.without(labels, kept), labels))
    power = make("Minimum", make("Maximum", make("BitcastConvert", largest, "f32"), _LEAST), _MOST)
    return power, einsum.among(labels, kept)


@helper()
def scaled_up(x: Term, labels: Labels, scale: tuple[Term, Labels]) -> Term:
    """`x` times a result of `scale-of`."""
    return make("Multiply", x, arrange(convert(scale[0], x.type.dtype), scale[1], labels, x.type.shape))


@helper()
def scaled_down(x: Term, labels: Labels, scale: tuple[Term, Labels]) -> Term:
    """`x` over a result of `scale-of`."""
    return scaled_up(x, labels, (make("Divide", 1, scale[0]), scale[1]))


@helper()
def contract_last_first_scaled(
    x: Term, x_labels: Labels, y: Term, y_labels: Labels, z: Term, z_labels: Labels, result: Labels, precision: str
) -> Term:
    """`contract-last-first` with `z` brought near 1, so that `y z` stays in range."""
    scale, own = scale_of(z, z_labels, result)
    pair, middle = contract_pair(
        y, y_labels, scaled_down(z, z_labels, (scale, own)), z_labels, x_labels + result, precision
    )
    # With a small `z` scaled up, the whole is `x y` times the length of a sum, which could overflow. So that much of
    # the scale is given back at once.
    terms = z.type.size // scale.type.size
    early = make("Minimum", make("Maximum", scale, 2.0 ** -(terms.bit_length() + 1)), 1)
    whole = contract(x, x_labels, scaled_up(pair, middle, (early, own)), middle, result, precision)
    return scaled_up(whole, result, (make("Divide", scale, early), own))


@helper()
def is_scaled_down(x: Term) -> bool:
    """Whether `x` comes from `scaled-down`."""
    product = behind_views(x)
    factor = behind_views(product.args[1]) if product.op == "Multiply" else product
    bound = factor.args[1].made if factor.op == "Divide" else factor
    limit = bound.args[1].made if bound.op == "Minimum" else bound
    return factor is not product and limit.op == "Constant" and limit.attrs[0].first == _MOST
