"""S-expressions that remember their lines and the comments above them."""

import re
from typing import Any, NamedTuple

from egraph_xla.errors import RuleError

_TOKEN = re.compile(
    r"""(?P<space>[^\S\r\n]+)|(?P<newline>\r\n?|\n)|;(?P<comment>[^\r\n]*)|(?P<open>[(\[])|(?P<close>[)\]])
    |"(?P<string>[^"\r\n]*)"|(?P<atom>[\w-]+:\w+\[[\d, ]*]|[^\s()\[\];"]+)|(?P<stray>.)""",
    re.VERBOSE,
)
_INTEGER = re.compile(r"-?[0-9]{1,40}")
_FLOAT = re.compile(r"-?(?:[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|inf)|nan")
_MAX_DEPTH = 100


class Symbol(str):
    """A bare word, as opposed to a quoted string."""


class Form(tuple[Any, ...]):
    """A parenthesised list. `[a b]` reads as `(vec-of a b)`."""

    line: int

    @property
    def head(self) -> str:
        return self[0] if self and isinstance(self[0], Symbol) else ""


class Statement(NamedTuple):
    form: Form
    comments: tuple[tuple[int, str], ...]  # the lines just above it, with their numbers


class Problem(Exception):
    """A fault at a line of a file that the catcher knows."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line

    def located(self, path: object) -> RuleError:
        return RuleError(f"{path}:{self.line}: {self}")


def form(items: Any, line: int) -> Form:
    made = Form(items)
    made.line = line
    return made


def _atom(word: str) -> Any:
    if word in ("true", "false"):
        return word == "true"
    return int(word) if _INTEGER.fullmatch(word) else float(word) if _FLOAT.fullmatch(word) else Symbol(word)


def parse(text: str, line: int = 1) -> list[Statement]:
    statements: list[Statement] = []
    comments: list[tuple[int, str]] = []
    open_lists: list[tuple[str, int, list[Any]]] = []
    blank = True
    for token in _TOKEN.finditer(text):
        kind, word = token.lastgroup, token[token.lastgroup or 0]
        if kind == "newline":
            comments = [] if blank and not open_lists else comments
            line, blank = line + 1, True
        elif kind == "comment":
            comments += [(line, word.lstrip(";").strip())] if blank and not open_lists else []
        elif kind == "open":
            if len(open_lists) == _MAX_DEPTH:
                raise Problem(line, f"syntax error: lists nest more than {_MAX_DEPTH} deep")
            open_lists.append((word, line, [Symbol("vec-of")] if word == "[" else []))
        elif kind == "close":
            if not open_lists or open_lists[-1][0] + word not in ("()", "[]"):
                raise Problem(line, f"syntax error: unmatched `{word}`")
            _, start, items = open_lists.pop()
            if open_lists:
                open_lists[-1][2].append(form(items, start))
            else:
                statements.append(Statement(form(items, start), tuple(comments)))
                comments = []
        elif kind != "space":
            if kind == "stray" or not open_lists:
                raise Problem(line, f"syntax error: unexpected `{token[0]}`")
            open_lists[-1][2].append(word if kind == "string" else _atom(word))
        blank = blank and kind in ("space", "newline")
    if open_lists:
        raise Problem(open_lists[0][1], f"syntax error: this `{open_lists[0][0]}` is never closed")
    return statements


def show(expression: Any) -> str:
    if isinstance(expression, Form):
        if expression.head == "vec-of":
            return f"[{' '.join(map(show, expression[1:]))}]"
        return f"({' '.join(map(show, expression))})"
    if isinstance(expression, bool):
        return str(expression).lower()
    return f'"{expression}"' if type(expression) is str else str(expression)
