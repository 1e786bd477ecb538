"""What to write in place of the forms of egglog that this dialect lacks."""

from egraph_xla.language.syntax import Problem

_ADVICE = {
    "birewrite": "write it as two `rewrite`s",
    "datatype datatype* sort constructor": "the constructors are fixed; see `egraph-xla rules reference`",
    "function set": "use `define` for a function, or `relation` for a fact",
    "let": "use `(define (name) value)`, or `(let ((name value)) body)` inside an expression",
    "ruleset unstable-combined-ruleset run run-schedule": "the schedule is fixed; `:ruleset` puts a rule in a phase",
    "check fail": "put a `; fires:` or `; skips:` example above the rule",
    "extract query-extract print-function print-size print-stats": "`egraph-xla explain` shows what is chosen",
    "subsume delete": "use the rule's option `:subsume`",
    ":cost :unextractable set-cost": "costs come from the cost model; `:worth` and `:force` steer a rule",
    "include input output push pop": "each file stands alone, beside the prelude",
    "panic": "`(require condition)` refuses a match",
    "vec-get vec-length vec-append vec-push vec-contains vec-set vec-empty": (
        "the helpers on lists are `get`, `length`, `join`, `has` and `put`, and `[]` is the empty one"
    ),
}
_ADVICE_FOR = {word: advice for words, advice in _ADVICE.items() for word in words.split()}


def refuse_egglog(word: str, line: int) -> None:
    if word in _ADVICE_FOR:
        raise Problem(line, f"`{word}` is a form of egglog that this dialect lacks: {_ADVICE_FOR[word]}")
