"""The docs' tables, from the records of the plan. A page marks the place of each with two comments."""

import re
from statistics import median

from experiments import jobs, peer, whole_programs
from experiments.common import SUMMARIES, Record, markdown_table, summary_texts
from experiments.figures.plan import LONG_JOBS, NEWEST, OLDEST, ORDINARY, OTHER_MODES, SCALES, SHORT_JOBS, VERSIONS

_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)
_SETS = {
    "unseen": "From public libraries' examples",
    "everyday": "Everyday programs",
    "models": "Models",
    "stepping": "Loops of small steps",
    "structure": "Patterns with structure",
}
_RUNS = {"Short, first run": (SHORT_JOBS, 0), "Short, second run": (SHORT_JOBS, 1), "Long": (LONG_JOBS, 0)}


class Tables:
    """Each public method but `written_into` gives the text for the place of its name."""

    def __init__(self, records: dict[str, Record]) -> None:
        self._records = records
        self._jax = {own: self._one(own, "environment")["jax"] for own in VERSIONS}

    def written_into(self, page: str) -> str:
        return _PLACE.sub(lambda found: f"{found[1]}{getattr(self, found[2])()}\n{found[3]}", page)

    def _one(self, *key: str) -> Record:
        return self._records["/".join(key)]

    def _all(self, *key: str) -> dict[str, Record]:
        start = "/".join(key) + "/"
        return {name.removeprefix(start): own for name, own in self._records.items() if name.startswith(start)}

    def machine(self) -> str:
        own = self._one(NEWEST, "environment")
        machine = f"{own['machine']}, with vectors of {own['vector_bits']} bits"
        return f"The figures are with jax {self._jax[NEWEST]}, unless they say otherwise. The machine: {machine}."

    def _job(self, name: str, run: str) -> Record:
        repeats, number = _RUNS[run]
        pairs = [self._one(NEWEST, own, name)["seconds"][number] for own in repeats]
        plain, ours = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
        return {"status": "ok", "speedup": plain / ours, "text": f"{plain / ours:.2f}x on {plain:.0f} s"}

    def jobs(self) -> str:
        rows = [[name, *(self._job(name, run)["text"] for run in _RUNS)] for name in jobs.NAMES]
        means = (summary_texts([self._job(name, run) for name in jobs.NAMES])[0] for run in _RUNS)
        return markdown_table(["Job", *_RUNS], [*rows, ["Geometric mean", *means]])

    def jobs_in_short(self) -> str:
        rows = [[run, *summary_texts([self._job(name, run) for name in jobs.NAMES])] for run in _RUNS]
        return markdown_table([f"{len(jobs.NAMES)} jobs", *SUMMARIES], rows)

    def calls(self) -> str:
        sets = [(name, own, self._all(own, "default", name)) for name in _SETS for own in VERSIONS]
        rows = [
            [f"{_SETS[name]} ({len(found)})", self._jax[own], *summary_texts(list(found.values()))]
            for name, own, found in sets
            if found
        ]
        return markdown_table(["Programs", "jax", *SUMMARIES], rows)

    def each_program(self) -> str:
        columns = {f"jax {self._jax[own]}": (own, "default") for own in VERSIONS}
        columns[f"{peer.NAME}, {self._jax[OLDEST]}"] = OLDEST, peer.NAME
        results = {
            program: {column: self._one(*key, name, program) for column, key in columns.items()}
            for name in ORDINARY
            for program in self._all(NEWEST, "default", name)
        }
        return whole_programs.table(results, list(columns))

    def other_modes(self) -> str:
        rows = [[f"`{mode}`", *summary_texts(list(self._all(NEWEST, mode, "unseen").values()))] for mode in OTHER_MODES]
        return markdown_table(["Mode", *SUMMARIES], rows)

    def first_calls(self) -> str:
        def texts(own: str, names: tuple[str, ...]) -> list[str]:
            records = (record for name in names for record in self._all(own, "default", name).values())
            pairs = [record["first_calls"] for record in records if record["status"] == "ok"]
            ratios, waits = [ours / plain for plain, ours in pairs], [ours - plain for plain, ours in pairs]
            return [self._jax[own], f"{median(ratios):.1f}x", f"{median(waits):.1f} s", f"{max(waits):.1f} s"]

        groups: dict[str, tuple[str, ...]] = {_SETS[name]: (name,) for name in ORDINARY}
        rows = [
            [title, *texts(own, names)] for title, names in (groups | {"All": ORDINARY}).items() for own in VERSIONS
        ]
        return markdown_table(["Programs", "jax", "Times `jax.jit`'s", "Added", "Added at worst"], rows)

    def overhead(self) -> str:
        own = self._one(NEWEST, "overhead")
        later = f"Dispatching a later call takes {own['call']:.2f}x the time that `jax.jit` does."
        return f"With a warm cache, lowering a model of {own['ops']:,} ops takes {own['warm']:.2f} s more.\n{later}"

    def guards(self) -> str:
        rows = [
            [dtype, f"{own['speedup']:.0f}x", f"{own['failing']:.2f}x", f"{own['failed']} of {own['calls']}"]
            for dtype, own in self._all(NEWEST, "guard").items()
        ]
        return markdown_table(["Type", "Speed-up", "Time where the check fails", "Calls in which it failed"], rows)

    def functions(self) -> str:
        own = self._one(OLDEST, "functions")
        where = f"{own['name']} of a {own['dtype']}, with jax {self._jax[OLDEST]}"
        return f"The largest error was {own['error']:.2f} ulp, in {where}."

    def scale(self) -> str:
        rows = [
            [SCALES[name], f"{own['ops']:,}", f"{own['seconds']:.0f} s", f"{own['GB']:.1f} GB"]
            for name, own in self._all(NEWEST, "scale").items()
        ]
        return markdown_table(["Program", "Ops", "Time", "Peak memory"], rows)
