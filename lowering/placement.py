"""The scopes in which each node of a graph is computed."""

from egraph_xla.ir.graph import CAPTURE, FLOATING, OPAQUE, ROOT, Graph
from egraph_xla.ops import Trait, ops_with

_GENERATORS, _CHEAP = ops_with(Trait.GENERATOR), ops_with(Trait.CHEAP)


def _masks(graph: Graph) -> set[int]:
    """Predicates turned into numbers only to multiply by. XLA selects instead, if it sees both ops together."""
    nodes = graph.nodes
    found = {at for at, node in enumerate(nodes) if node.op == "Convert" and nodes[node.args[0]].type.dtype == "pred"}
    return found - {arg for node in nodes if node.op != "Multiply" for arg in node.args}


class Placement:
    """A node runs in the outermost scope that has its operands, with two exceptions.

    Broadcasts, masks, and cheap work on nothing but those, are repeated in each scope that uses them,
    where XLA fuses them; hoisted, they would be stored. Work on constants alone stays inside its fence.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._scopes = graph.node_scopes()
        self._repeated: list[bool] = []
        masks = _masks(graph)
        for index, node in enumerate(graph.nodes):
            cheap = node.op in _CHEAP and all(self._repeated[arg] for arg in node.args)
            self._repeated.append(cheap or node.op in _GENERATORS or index in masks)
        self.homes: list[set[int]] = [set() for _ in graph.nodes]
        for root in graph.roots:
            self.homes[root].add(self.home(root, ROOT))
        for index in reversed(range(len(graph.nodes))):
            for scope in self.homes[index]:
                for arg, user in zip(graph.nodes[index].args, self.user_scopes(index, scope), strict=True):
                    self.homes[arg].add(self.home(arg, user))

    def home(self, index: int, user: int) -> int:
        """Where the copy of a node that scope `user` reads is computed."""
        if self._repeated[index]:
            return user
        if self._scopes[index] != FLOATING:
            return self._scopes[index]
        while not self._graph.scopes[user].fenced:
            user = self._graph.scopes[user].parent
        return user

    def user_scopes(self, index: int, scope: int) -> list[int]:
        """For each argument of a node computed in `scope`, the scope that reads it."""
        node = self._graph.nodes[index]
        if node.op == CAPTURE:
            return [self._scopes[node.args[0]] if self._scopes[node.args[0]] != FLOATING else scope]
        if node.op != OPAQUE:
            return [scope] * len(node.args)
        opaque = node.attrs[1]
        users = [scope] * opaque.operands + [region for region, count in opaque.regions for _ in range(count)]
        return users + [scope] * (len(node.args) - len(users))
