"""Where a transform applies. A site is a loop of the input or the code outside all loops, and goes by its origin."""

from collections.abc import Collection

from egraph_xla.ir.graph import NO_ORIGIN, OPAQUE, WHILE, Graph

TOP = NO_ORIGIN


class SiteMap:
    """An op keeps its origin through every rewrite, so a site means the same in each candidate."""

    def __init__(self, source: Graph) -> None:
        loops = [node for node in source.nodes if node.op == OPAQUE and node.attrs[1].name == WHILE]
        of_scope = {scope: loop.origin for loop in loops for scope, _ in loop.attrs[1].regions}
        for number, scope in enumerate(source.scopes):
            of_scope.setdefault(number, of_scope.get(scope.parent, TOP))
        placed = zip(source.nodes, source.node_scopes(), strict=True)
        self._sites = {node.origin: of_scope.get(scope, TOP) for node, scope in placed if node.origin != NO_ORIGIN}
        self._sites |= {loop.origin: loop.origin for loop in loops}
        self.outer = {loop.origin: of_scope[loop.attrs[0]] for loop in loops}

    def site_of(self, origin: int) -> int:
        return self._sites.get(origin, TOP)


class Sites:
    """Those at which one application may change the graph, or None for all. It notes those at which it does."""

    def __init__(self, map: SiteMap, allowed: Collection[int] | None = None) -> None:
        self._map, self._allowed = map, allowed
        self.used: dict[int, None] = {}

    def admit(self, origin: int) -> bool:
        """To be asked once a change to the op of this origin is otherwise decided."""
        site = self._map.site_of(origin)
        self.used |= {site: None} if self._allowed is None or site in self._allowed else {}
        return site in self.used

    def includes(self, origin: int) -> bool:
        return self._map.site_of(origin) in self.used

    def nearest(self, origin: int) -> int:
        """The used site that answers for a changed op: the innermost around it, or else the first."""
        site = self._map.site_of(origin)
        while site not in self.used and site in self._map.outer:
            site = self._map.outer[site]
        return site if site in self.used else next(iter(self.used))
