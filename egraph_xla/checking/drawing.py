"""Random cases of a rule's pattern that pass its guards. Its examples only seed the choices."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from egraph_xla.checking.attributes import lookalikes
from egraph_xla.checking.cases import Case
from egraph_xla.checking.coverage import Probe
from egraph_xla.checking.patterns import MISFITS, Match, need
from egraph_xla.checking.programs import RandomLoop, RandomTerms
from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_inexact
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.rules import Atom, Rule, Variable, op_of, roots_of
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops import OPS
from egraph_xla.ops.services import Use

_NUMBERS = (0, 1, -1, 2, 3, 4, 8, 7, -2, 0.5, -0.5, 1.5, 0.25, 0.3, -0.0, 1e-20, 1e20, math.inf, -math.inf, math.nan)
# Just past what a narrow type can count.
_LONG_SIZES = (9, 17, 33, 65, 129, 130, 257, 300, 2051)
_LONG_SIZE, _VERY_LONG_SIZES = 300, (32_770, 65_540)
_LARGEST, _LARGEST_UNROLLED = 70_000, 300  # elements
_OF_SEVERAL_RESULTS = ("SortBy", "SortByKeys", "TopK")
_TRIES_PER_CASE, _MOST_TRIES_PER_CASE, _DEEPEST_FACT = 20, 80, 2


def _highest_count(dtype: str) -> int:
    return 2 ** (int(float_info(dtype).nmant) + 1) if is_inexact(dtype) else integer_range(dtype)[1]


class Seeds:
    """What a rule and its examples suggest: numbers, element types, and uses of each op."""

    def __init__(self, words: Sequence[Any], cases: Sequence[Case]) -> None:
        parts = [part for case in cases for part in case.root.new_parts(set())]
        terms = [*parts, *(term for case in cases for term in case.inputs.values())]
        splats = [part.attrs[0].first for part in parts if part.op == "Constant"]
        self.numbers = [n for n in dict.fromkeys([*words, *splats]) if type(n) in (int, float) and math.isfinite(n)]
        self.dtypes = [word for word in (*words, *(term.type.dtype for term in terms)) if word in DTYPES]
        self.operators = [word for word in (*words, *(part.op for part in parts)) if word in OPS]
        self.roots: list[TensorType] = []
        self.uses: dict[tuple[str, TensorType], list[Use]] = defaultdict(list)
        for case in cases:
            self.add(case)
        self.lookalikes: dict[tuple[str, TensorType], list[Use]] = defaultdict(list)
        for part in parts:
            others = lookalikes(part.op, part.operand_types, part.attrs)
            self.lookalikes[part.op, part.type] += [(part.operand_types, attrs) for attrs in others]
        thresholds = [n for n in self.numbers if isinstance(n, int) and 4 < n <= 4096]
        self.long_sizes = [size for n in thresholds for size in (n - 1, n, n + 1, n + 1, 2 * n + 1)]
        # Just past each of those, and past what each type that it names can count.
        counts = [n for name in words if name in DTYPES and (n := _highest_count(name)) <= max(_VERY_LONG_SIZES)]
        self.telling_sizes = sorted({_LONG_SIZE, *(n + 1 for n in thresholds), *(n + 3 for n in counts)})

    def add(self, case: Case) -> None:
        self.roots.append(case.root.type)
        for part in case.root.new_parts(set()):
            self.uses[part.op, part.type].append((part.operand_types, part.attrs))


class _Draw(RandomTerms):
    """Each case has a temper of its own, so that rare choices also come together."""

    most_rank = 5

    def __init__(self, random: Random, seeds: Seeds) -> None:
        super().__init__(random, list(DTYPES))
        self.seeds, self.plainness = seeds, random.choice([0.1, 0.4, 0.7, 0.93])
        self.seeded = random.choice([0.0, 0.0, 0.7, 0.95])
        self._sizes = random.choice([[2], [3], [2, 3], [1, 2, 3], [2, 3, 4, 5], [1, 2, 3, 4, 5, 6]])
        self.long: list[int] = []
        if self.one_in(4):
            self.long = [random.choice(random.choice([_LONG_SIZES, seeds.long_sizes or _LONG_SIZES]))]
            self.long = [random.choice(_VERY_LONG_SIZES)] if self.one_in(30) else self.long

    def choice(self, options: Sequence[Any]) -> Any:
        need(options)
        return self.random.choice(options)

    def arrangement(self, items: Sequence[Any], count: int | None = None) -> tuple[Any, ...]:
        places = self.random.sample(range(len(items)), self.random.randint(0, len(items)) if count is None else count)
        return tuple(items[at] for at in (sorted(places) if self.one_in(3) else places))

    def element_type(self, options: Sequence[str]) -> str:
        seeded = [name for name in self.seeds.dtypes if name in options]
        usual = [name for name in ("f32", "s32", "pred", "bf16", "s8", "u8") if name in options]
        return str(self.choice(self.random.choice([options, seeded or options, seeded or options, usual or options])))

    def index_dtype(self) -> str:
        return self.random.choice(["s32", "s32", "s32", "s8", "u8", "s64", "u32", "s4"])

    def size(self) -> int:
        return self.long.pop() if self.long and self.one_in(2) else self.random.choice(self._sizes)

    def integer(self, low: int | None, high: int | None = None) -> int:
        if low is None:
            return 0 if self.random.random() < self.plainness else self.random.choice([1, 2, 1, 3, -1, -2])
        need(high is None or low <= high)
        if high is not None:
            return self.random.choice([low, high, self.random.randint(low, high)])
        if self.random.random() < self.plainness:
            return low
        return low + (self.long.pop() if self.long and self.one_in(4) else self.random.choice([1, 1, 2, 3]))

    def factors(self, size: int) -> Shape:
        shape = []
        for _ in range(self.random.randrange(4)):
            shape.append(self.random.choice([n for n in range(1, 10) if size % n == 0]))
            size //= shape[-1]
        return self.shuffled([*shape, *[size] * (size > 1)])

    def root(self) -> TensorType:
        if self.random.random() < self.seeded:
            return self.random.choice(self.seeds.roots)
        rank = self.random.choice([1, 2] if self.long else [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5])
        rank = max(rank, self.random.choice(self.seeds.roots).rank) if self.one_in(3) else rank
        return TensorType(self.element_type(list(DTYPES)), tuple(self.size() for _ in range(rank)))


class _RandomMatch(Match):
    tries = 12
    draw: _Draw

    def __init__(self, rule: Rule, draw: _Draw, support: Sequence[Rule], depth: int = 0) -> None:
        super().__init__(rule, draw)
        self._support, self._depth = support, depth
        self._facts = {atom.columns[0].name: atom.table for atom in rule.atoms if not op_of(atom)}
        self._uses: dict[tuple[str, TensorType], Use] = {}
        self._loop: RandomLoop | None = None  # whose body is being drawn

    def leaf(self, name: str, type: TensorType) -> Term:
        need(_is_usable(type) and not type.parts)
        if name in self._facts:
            return self._with_fact(self._facts[name], type)
        if self._loop and not self.draw.one_in(3):
            return self._loop.varying(type)
        earlier = [term for term in self.bindings.values() if isinstance(term, Term) and term.type == type]
        if earlier and self.draw.one_in(6):
            return self.draw.random.choice(earlier)
        if self.draw.one_in(10):
            return splat(self.number(type), type)
        if self.draw.one_in(12):  # a range that a guard can see
            return make("Multiply", self.draw.input(type), self.draw.choice([1e37, 1e-30, self.number(type)]))
        return self.draw.operand(type) if self.draw.one_in(6) else self.draw.input(type)

    def _matching(self, atom: Atom, type: TensorType) -> Term:
        """A carry and a trip are drawn only within their loop."""
        names = [column.name for column in atom.columns[1 : atom.terms]]
        if atom.table in ("Carry", "Trip"):
            if not self._loop:
                raise Reject
            term = self._loop.carry(self._outside(names[0], type)) if names else self._loop.trip(type)
            self.bindings |= {
                own.name: x
                for own, x in zip(atom.columns[atom.terms :], term.attrs, strict=True)
                if isinstance(own, Variable)
            }
            return term
        if atom.table != "Final":
            need(op_of(atom) != "Loop")
            return super()._matching(atom, type)
        outer, self._loop = self._loop, RandomLoop(self.draw, self.draw.seeds.long_sizes)
        if names[0] not in self._atoms:
            self.bindings.setdefault(names[0], self._loop.carry(self._outside("", type)))
        carry, next = self.build(names[0], type), self.build(names[1], type)
        loop, self._loop = self._loop.closed(carry, next), outer
        need(self.bindings.setdefault(names[2], loop) is loop)
        return make("Final", carry, next, loop)

    def _outside(self, name: str, type: TensorType) -> Term:
        loop, self._loop = self._loop, None
        try:
            return self.leaf(name, type) if not name else self.build(name, type)
        finally:
            self._loop = loop

    def _with_fact(self, table: str, type: TensorType) -> Term:
        """A case of a rule that states the fact."""
        stating = [r for r in self._support if any(a.relation and a.relation.table == table for a in r.actions)]
        for _ in range(self.tries):
            rule = self.draw.choice(stating)
            if roots_of(rule) and (self._depth < _DEEPEST_FACT or all(map(op_of, rule.atoms))):
                with contextlib.suppress(*MISFITS):
                    match = _RandomMatch(rule, self.draw, self._support, self._depth + 1)
                    term = match.build(roots_of(rule)[0], type)
                    need(not refusal(rule, match.bindings))
                    return term
        return self.draw.input(type)

    def node(self, op: str, args: Sequence[Term], attrs: tuple[Any, ...], type: TensorType) -> Term:
        term = make(op, *OPS[op].grouped(args), *attrs)
        need(term.type == type and _is_usable(type))
        return term

    def number(self, type: TensorType) -> Number:
        draw, shape = self.draw, type.shape or (1,)
        near = draw.choice([*draw.seeds.numbers, *shape]) + draw.choice([0, 0, 0, 1, -1])
        edges = _NUMBERS if is_inexact(type.dtype) else (*integer_range(type.dtype), DTYPES[type.dtype].bits - 1)
        value: Number = draw.choice([near, near, draw.choice(_NUMBERS), draw.choice(_NUMBERS), draw.choice(edges)])
        return value

    def splat(self, value: Any, type: TensorType) -> tuple[Term, Any]:
        need(not type.parts)
        term = splat(value, type)
        return term, term.attrs[0].first

    def literal(self, type: TensorType) -> Literal:
        need(_is_usable(type) and type.size <= 1024 and not type.parts)
        draw = self.draw
        forms = [np.array([self.number(type) for _ in range(type.size)], float).reshape(type.shape)]
        forms += [np.full(type.shape, self.number(type)), *np.indices(type.shape)]
        forms += [np.eye(type.shape[0], type.shape[1])] * 2 if type.rank == 2 else []
        with np.errstate(all="ignore"):
            return Literal.of(np.asarray(draw.choice(forms)).astype(DTYPES[type.dtype].numpy))

    def operator(self, options: Sequence[str]) -> str:
        seeded = [name for name in self.draw.seeds.operators if name in options]
        return str(self.draw.choice(seeded if seeded and self.draw.one_in(2) else options))

    def use(self, op: str, type: TensorType) -> Use:
        """Parts of a pattern often share their attributes, so an earlier use is a good guess."""
        need(op in _OF_SEVERAL_RESULTS or not type.parts)
        seeded = self.draw.seeds.uses.get((op, type))
        if (op, type) in self._uses and self.draw.one_in(3):
            return self._uses[op, type]
        if seeded and self.draw.random.random() < self.draw.seeded:
            alike = self.draw.seeds.lookalikes.get((op, type)) if self.draw.one_in(3) else None
            return self._uses.setdefault((op, type), self.draw.random.choice(alike or seeded))
        use = super().use(op, type)
        self._uses.setdefault((op, type), use)
        return use


def _is_usable(type: TensorType) -> bool:
    return min(type.shape, default=1) > 0 and type.size <= _LARGEST


def refusal(rule: Rule, bindings: Bindings) -> str:
    """The guard that refuses a match, as far as that shows without the facts that the rule needs."""
    for guard in rule.guards:
        try:
            if guard.holds(bindings) is False:
                return guard.text
        except MISFITS:
            return guard.text
        except Exception:  # a fact's variable, or a fault that the trial will report
            break
    return ""


def drawn_cases(
    rule: Rule, seeds: Seeds, support: Sequence[Rule], count: int, probe: Probe, seed: int
) -> tuple[list[Case], Counter[str]]:
    """Up to `count` cases, spread over the ways through the guards; and how often each guard refused."""
    random, refusals, roots = Random(seed), Counter[str](), roots_of(rule)
    kinds: dict[Any, dict[str, Case]] = defaultdict(dict)
    found = 0
    for tried in range(_MOST_TRIES_PER_CASE * count if len(roots) == 1 else 0):
        if tried > _TRIES_PER_CASE * count and sum(map(len, kinds.values())) >= count // 2:
            break
        draw = _Draw(random, seeds)
        match = _RandomMatch(rule, draw, support)
        try:
            root = _built(match, roots[0], draw.root())
        except MISFITS:
            continue
        probe.taken.clear()
        if refused := refusal(rule, match.bindings):
            refusals[refused] += 1
            continue
        case, longest = draw.case(root), max(max(t.type.shape, default=0) for t in (root, *draw.inputs.values()))
        kind = DTYPES[root.type.dtype].kind, longest > 8, frozenset(probe.taken)
        if found < count and case.text not in kinds[kind]:  # where matches are rare, each leads to its neighbours
            seeds.add(case)
        kinds[kind][case.text] = case
        if (found := found + 1) == 3 * count:
            break
    in_turn = itertools.zip_longest(*(own.values() for own in kinds.values()))
    return [case for cases in in_turn for case in cases if case][:count], refusals


def _built(match: _RandomMatch, name: str, type: TensorType) -> Term:
    need(not match.rule.expands or type.size <= _LARGEST_UNROLLED)
    if any(atom.columns[0] == Variable(name) and op_of(atom) in _OF_SEVERAL_RESULTS for atom in match.rule.atoms):
        (several,), attrs = OPS["Part"].operands_for(match.draw, type)
        return make("Part", match.build(name, several), *attrs)
    return match.build(name, type)
