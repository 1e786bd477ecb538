"""Tries a rule of the ruleset `loops` on whole cases, whose loops are then written out trip by trip."""

from collections.abc import Sequence

from egraph_xla.checking.cases import Case, graph_of
from egraph_xla.checking.coverage import Probe
from egraph_xla.checking.trial import Instance, Values
from egraph_xla.ir.graph import PARAMETER, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.language.helpers import loops
from egraph_xla.language.helpers.builders import broadcast
from egraph_xla.language.rules import Rule
from egraph_xla.language.terms import Reject, Term, cone, make, splat
from egraph_xla.ops import ShapeError
from egraph_xla.search.rewriting import rewrite
from egraph_xla.search.rule_records import RuleRecord, summed

_MOST_OPS = 4000  # of one side
_OPEN_TRIPS = 6  # within which a loop of unknown length must end as written; the rule's form gets twice as many


class LoopTrial:
    """In the place of a `Trial`. A rewrite within a loop holds for any carries, so both sides are the whole case."""

    def __init__(self, cases: Sequence[Case], rule: Rule, probe: Probe) -> None:
        self.instances: list[Instance] = []
        self._inputs: list[tuple[str, TensorType]] = []
        self._fault, records = "", []
        for case in cases:
            records.append(record := RuleRecord())
            self._try(case, rule, record, probe)
            if record.fault and not self._fault:
                self._fault = f"counterexample to `{rule.name}`: {record.fault}\n  program: {case.text[:600]}"
        self.records = {rule: summed(records)}

    def _try(self, case: Case, rule: Rule, record: RuleRecord, probe: Probe) -> None:
        graph, _, names = graph_of([case])
        leaves = [Term(graph.nodes[at].type, id=len(self._inputs) + at) for at in names]
        self._inputs += [(name, graph.nodes[at].type) for at, name in names.items()]
        writer = _Writer(leaves)
        try:
            left, endings = writer.written_out(graph, _OPEN_TRIPS)
        except (Reject, ShapeError):  # a variant that is too long, or has a carry outside its loop
            return
        if not all(node.type.size for node in graph.nodes):
            return
        probe.taken.clear()
        found = rewrite(graph, [rule], heeds_worth=False, record=record)
        try:
            if record.applied and not record.fault:
                right = writer.written_out(found, 2 * _OPEN_TRIPS)[0]
                self.instances.append(Instance(rule, case, left, right, endings, branches=frozenset(probe.taken)))
        except ShapeError as error:
            record.fault = str(error)
        except Reject:
            pass

    def fault_of(self, rule: Rule) -> str | None:
        return self._fault or None

    def name_of(self, parameter: int) -> str:
        return self._inputs[parameter][0]

    def parameters(self, instance: Instance) -> dict[int, TensorType]:
        sides = (own for own in (instance.left, *instance.leaves) if own and not own.op)
        return {leaf.id: leaf.type for leaf in sorted(sides, key=lambda leaf: leaf.id)}

    def values(self, instance: Instance, inputs: Values) -> Values:
        return inputs


class _Writer:
    def __init__(self, leaves: Sequence[Term]) -> None:
        self._leaves, self._shared = leaves, dict[tuple[object, ...], Term]()

    def written_out(self, graph: Graph, open_trips: int) -> tuple[Term, tuple[Term, ...]]:
        """The result, and for each outermost loop of unknown length, that it has ended. Raises Reject if too long."""
        terms, endings = list[Term](), list[Term]()
        for node in graph.nodes:
            args = tuple(terms[arg] for arg in node.args)
            term = self._leaves[node.attrs[1]] if node.op == PARAMETER else Term(node.type, node.op, args, node.attrs)
            if node.op == "Final":
                term, has_ended = _final(open_trips, *args)
                endings += [] if loops.open_loops(has_ended) else [has_ended]
            terms.append(_chosen(*args) if node.op == "Case" else term)
        if loops.open_loops(result := terms[graph.results[0]]):
            raise ShapeError("a `Carry` or a `Trip` is used where nothing gives it a value")
        return self._interned(result), tuple(map(self._interned, endings))

    def _interned(self, term: Term) -> Term:
        """What both sides compute alike is then one term, and rounds alike."""

        def shared(part: Term, args: tuple[Term, ...]) -> Term:
            return self._shared.setdefault((part.op, args, part.attrs), Term(part.type, part.op, args, part.attrs))

        return term.fold(lambda leaf: leaf, shared)


def _select(flag: Term, x: Term, y: Term) -> Term:
    return make("Select", broadcast(flag, (), x.type.shape), x, y)


def _chosen(index: Term, *branches: Term) -> Term:
    *others, found = branches
    for at, branch in enumerate(others):
        found = _select(make("Compare", index, at, "EQ"), branch, found)
    return found


def _final(open_trips: int, carry: Term, next: Term, loop: Term) -> tuple[Term, Term]:
    loop = loops.with_nexts(loop, (carry,), (next,))
    carries, steps = loops.carries(loop), (loops.test_of(loop), *loops.nexts(loop))
    inside = cone(steps, lambda own: not loops.is_invariant(own, loop))
    counters = tuple(own for own in inside if own.op == "Trip" and own.attrs[0] == loops.number_of(loop))
    count = loops.trips(loop) if loops.is_counted(loop) else open_trips
    if count * len(inside) > _MOST_OPS:
        raise Reject
    values, goes_on = tuple(map(loops.start, carries)), None
    for trip in range(count + 1):
        test, *new = loops.substitute(steps, (*carries, *counters), (*values, *(splat(trip, c.type) for c in counters)))
        goes_on = make("And", goes_on, test) if goes_on and not loops.is_counted(loop) else test
        if trip < count:
            values = tuple(new if loops.is_counted(loop) else map(_select, [goes_on] * len(new), new, values))
    assert goes_on
    return values[carries.index(carry)], make("Not", goes_on)
