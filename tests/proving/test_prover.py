"""A proof must mean that the rule is true, and a refutation that it is false."""

import json

import pytest

from egraph_xla.cli import proofs
from egraph_xla.cli.main import main
from egraph_xla.language import library
from egraph_xla.proving import goals, statuses
from egraph_xla.proving.prover import prove
from tests.support import command, write_rule

BUILT_IN = {
    rule.name: (rule, file) for file in map(library.compile_file, library.built_in_texts()) for rule in file.rules
}
SLICE = "sign-of-square range-of-iota decide-less finite-integer multiply-minus-one identity-on-the-right select-nested sign-mask-as-select remainder-as-mask broadcast-sort-axes sink-broadcast-reduce bitcast-chain bitcast-of-transpose reshape-merge transpose-merge slice-merge slice-of-broadcast pad-merge dynamic-slice-as-static squeeze-broadcast slice-of-dot unroll-short-reduce"
FALSE = {
    "two-variables": "(Abs (Multiply x y)) (Multiply x y) :when ((is-float x))",
    "any-start": "(DynamicSlice (DynamicUpdateSlice _ u _ a) _ a n) u :when ((= n (get (shape u) a)))",
    "rank-3": "(Transpose (Transpose x p) p) x",
    "long-iota": "(Remainder (Iota s32 to a) 16) (Iota s32 to a)",
    "one-value": "(Compare x 123456789 GT) (Compare x 123456789 GE) :when ((= (dtype x) s32))",
    "halves": "(RoundNearestAfz x) (RoundNearestEven x) :when ((>= (bits x) 32))",
    "one-constant": "(Maximum x (Splat v)) x :when ((= (dtype x) f32) (< v -1e38))",
    "one-size": "(Reverse x over) x :when ((= (product (pick (shape x) over)) 257))",
    "stand-in-for-an-op": "(Unary op (Transpose x order)) (Transpose (Negate x) order) :when ((= (rank x) 2))",
    "stand-in-for-a-combiner": "(Reduce (Reverse x _) op over) (Reduce (Reverse x over) Add over) :when ((= (rank x) 1) (= over [0]))",
    "swapped-operands": "(Binary op (Reverse x a) (Reverse y a)) (Reverse (Binary op y x) a)",
    "copies-in-a-sum": "(Reduce (BroadcastInDim x [] _) op [0]) x",
    "cropped": "(Pad (Pad x v [a] [0] [0]) v [b] [0] [0]) (Pad x v [(+ a b)] [0] [0])",
    "bytes-reversed": "(BitcastConvert (Reverse x over) t) (Reverse (BitcastConvert x t) (axes (BitcastConvert x t))) :when ((< (bits t) (bits x)) (= over (axes x)))",
    "ill-typed": "(Transpose x _) x",
}


def status_of(tmp_path, text, tier="exact"):
    (source,) = library.read_texts([write_rule(tmp_path, text, tier)])
    file = library.sound(library.compile_file(source))
    return prove(file.rules[0], file, tier)


@pytest.mark.parametrize("name", SLICE.split())
def test_shipped_status_is_what_the_prover_finds(name):
    rule, file = BUILT_IN[name]
    assert prove(rule, file, rule.tier) == statuses.known_status(rule, file)


def test_shipped_statuses_are_of_the_present_rules():
    shipped = json.loads(statuses.SHIPPED.read_text())
    assert {name: entry[0] for name, entry in shipped.items()} == {
        name: statuses.fingerprint(*own)[:12] for name, own in BUILT_IN.items()
    }, "run `make proofs`"
    words = [entry[1] for entry in shipped.values()]
    assert statuses.REFUTED not in words
    assert (
        f"{words.count(statuses.PROVED)} of the {len(words)} built-in rules"
        in (library.BUILT_IN / "README.md").read_text()
    )


@pytest.mark.parametrize("name", FALSE)
def test_false_rule_is_refuted(tmp_path, name):
    word, detail = status_of(tmp_path, f'(rewrite {FALSE[name]} :name "{name}")')
    assert word == statuses.REFUTED, detail
    assert f"counterexample to `{name}`" in detail
    assert "\n  program: (" in detail


def test_false_fact_is_refuted(tmp_path):
    text = '(rule ((= e (Maximum _ (Splat v))) (>= v 0)) ((non-negative e)) :name "r")'
    assert status_of(tmp_path, text).word == statuses.REFUTED


@pytest.mark.parametrize(
    ("rule", "tier", "reason"),
    [
        ("(Power x 2) (Multiply x x) :when ((= (dtype x) f32))", "standard", "equal bits"),
        ("(Add x y) (if (= x y) x (Add y x))", "exact", "compares terms"),
        ("(Negate x) x :when ((= (rank x) 4))", "exact", "never applies"),
        ("(Reverse x [0]) (concatenate (for at (range (size x)) x) 0) :when ((> (size x) 99))", "exact", "unrolling"),
        ("(Sort (Sort x a) a) (Sort x a)", "exact", "Sort is not modelled"),
    ],
)
def test_what_is_not_shown_is_not_called_proved(tmp_path, rule, tier, reason):
    word, detail = status_of(tmp_path, f'(rewrite {rule} :name "r")', tier)
    assert word == statuses.TESTED_ONLY
    assert reason in detail


def test_a_limit_is_no_proof(tmp_path, monkeypatch):
    monkeypatch.setattr(goals, "_STEPS", 100)
    text = '(rewrite (Multiply x 4) (Add (Add x x) (Add x x)) :when ((= (dtype x) f32)) :name "r")'
    assert status_of(tmp_path, text) == (statuses.TESTED_ONLY, "z3 reached its limit on f32")


def test_command_and_list(tmp_path, capsys):
    true = '(rewrite (Not (And x y)) (Or (Not x) (Not y)) :name "de-morgan")'
    path = write_rule(tmp_path, true + '\n(rewrite (Abs x) x :name "drop-abs")')
    done = command("rules", "prove", path)
    assert done.returncode == 1
    assert "de-morgan: proved for every value" in done.stdout
    assert f"{path}:2: counterexample to `drop-abs`" in done.stdout

    def listed():
        assert main(["rules", "list", str(path)]) == 0
        return {line.split()[0]: line.split()[3] for line in capsys.readouterr().out.splitlines()}

    assert [listed()[name] for name in ("de-morgan", "drop-abs", "slice-merge")] == ["proved", "refuted", "proved"]
    path.write_text(true.replace("(Or", "(Xor"))
    assert listed()["de-morgan"] == "not"


def test_without_z3_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(proofs, "find_spec", lambda _: None)
    assert main(["rules", "prove"]) == 1
    assert "pip install z3-solver" in capsys.readouterr().err


def test_a_rule_that_runs_out_of_time_is_tested_only_and_is_tried_again(tmp_path, capsys):
    path = write_rule(tmp_path, '(rewrite (Not (Not x)) x :name "twice")')
    assert main(["rules", "prove", str(path), "--time-limit", "0.001"]) == 0
    assert "twice: tested only: there was no answer within 0.001 s" in capsys.readouterr().out
    (file,) = map(library.compile_file, library.read_texts([path]))
    assert statuses.known_status(file.rules[0], file) is None
