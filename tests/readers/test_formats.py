import gzip
import os
import random
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import egraph_xla
from egraph_xla.language.library import RuleText, compile_file
from egraph_xla.mlir import payloads, protobuf, xla
from egraph_xla.readers import files
from egraph_xla.readers.program import load
from tests.support import CHAIN, ROOT, assert_close, chain, command, fast_path, lower, ops, optimize, run, used_rules

TEXT = lower(chain, *CHAIN).as_text()
HLO = lower(chain, *CHAIN).as_text("hlo")


def field(number, payload):
    length, size = b"", len(payload)
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def exported():
    return jax.export.export(jax.jit(chain), platforms=["cpu"])(*CHAIN)


def unchanged(format):
    return optimize(TEXT, disable="*").serialize(format)


SOURCES = {
    "text": lambda: TEXT,
    "hlo": lambda: HLO,
    "lowered": lambda: lower(chain, *CHAIN),
    "exported": exported,
    "serialized export": lambda: bytes(exported().serialize()),
    "bytecode": lambda: unchanged("bytecode"),
    "portable": lambda: unchanged("portable"),
    "written hlo": lambda: unchanged("hlo"),
    "module proto": lambda: unchanged("hlo-proto"),
    "wrapped proto": lambda: field(1, xla.hlo_text_to_proto(HLO)),
    "optimized hlo": lambda: jax.jit(chain).lower(*jax.device_put(CHAIN, jax.devices("cpu")[0])).compile().as_text(),
    "gzip": lambda: gzip.compress(xla.hlo_text_to_proto(HLO)),
    "bom and crlf": lambda: HLO.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda: TEXT.encode("utf-16"),
    "utf-16 without bom": lambda: HLO.encode("utf-16-be"),
    "hlo without a header": lambda: HLO.partition("\n")[2].replace("ENTRY ", ""),
    "commented": lambda: "// a note\n\n" + HLO,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_format_is_recognised_by_content(tmp_path, kind):
    source = SOURCES[kind]()
    if isinstance(source, bytes):
        (tmp_path / "misleading.mlir").write_bytes(source)
        source = tmp_path / "misleading.mlir"
    result = optimize(source, strict=True)
    assert "regroup-products" in used_rules(result.report)
    assert_close(run(result.stablehlo, *CHAIN), chain(*CHAIN))


def test_optimized_hlo_with_layouts_and_bitcasts():
    def shuffled(a, b, v):
        return jnp.tanh(a.reshape(8, 32, 256).transpose(2, 0, 1) + 1).reshape(256, 256).T @ b @ v, jnp.sort(v)

    text = jax.jit(shuffled).lower(*jax.device_put(CHAIN, jax.devices("cpu")[0])).compile().as_text()
    assert "fusion(" in text
    assert "bitcast(" in text
    result = optimize(text, strict=True)
    assert "regroup-products" in used_rules(result.report)
    assert_close(run(result.stablehlo, *CHAIN), shuffled(*map(jnp.asarray, CHAIN)))


@pytest.mark.parametrize(
    ("header", "body", "signature"),
    [
        ("", "x = f32[2] parameter(0)\n ROOT r = (f32[2]) tuple(x)", "(f32[2]{0})->(f32[2]{0})"),
        ("", "ROOT x = f32[2,3]{0,1} parameter(0)", "(f32[2,3]{0,1})->f32[2,3]{0,1}"),
        (
            ", input_output_alias={ {1,0}: (1, {}, may-alias) }",
            "p = (f32[2], s32[]) parameter(0)\n q = f32[2] parameter(1)\n a = f32[2] get-tuple-element(p), index=0\n"
            " t = (f32[2]) tuple(q)\n ROOT r = (f32[2], (f32[2])) tuple(a, t)",
            "{1,0}: (1, {}, may-alias) }, entry_computation_layout={((f32[2]{0}, s32[]), f32[2]{0})->(f32[2]{0}, (f32[2]{0}))",
        ),
    ],
)
def test_hlo_keeps_its_signature(header, body, signature):
    assert signature in optimize(f"HloModule m{header}\nENTRY e {{ {body} }}", strict=True).hlo


TABLE = np.arange(70_000, dtype=np.float32) ** 0.5


def scaled_by(constant, size=TABLE.size):
    type = f"tensor<{size}xf32>"
    return f"""func.func @main(%x: {type}) -> {type} {{
      %c = stablehlo.constant {constant} : {type}
      %n = stablehlo.negate %x : {type}
      %p = stablehlo.negate %n : {type}
      %y = stablehlo.multiply %p, %c : {type}
      return %y : {type} }}"""


@pytest.mark.parametrize("format", ["stablehlo", "bytecode", "hlo"])
def test_large_constants_are_written_in_full(monkeypatch, format):
    text = scaled_by(f'dense<"0x{TABLE.tobytes().hex()}">')
    parsed_whole = optimize(text, strict=True)
    monkeypatch.setattr(payloads, "_FEWEST_DIGITS", 1000)
    assert list(load(text).payloads.values()) == [TABLE.tobytes()]
    result = optimize(text, strict=True)
    assert result.stablehlo == parsed_whole.stablehlo
    again = optimize(result.serialize(format), strict=True)
    assert_close(run(again.stablehlo, TABLE), TABLE * TABLE)


@pytest.mark.parametrize(("limit", "opaque"), [(70_000, {}), (69_999, {"stablehlo.constant": 1})])
def test_a_table_too_large_to_analyse_is_not_copied_into_the_search(monkeypatch, limit, opaque):
    monkeypatch.setattr("egraph_xla.mlir.attributes.MOST_KNOWN_ELEMENTS", limit)
    table = np.arange(70_000, dtype=np.int32)
    text = f"""func.func @main(%x: tensor<70000xi32>) -> tensor<70000xi32> {{
      %table = stablehlo.constant dense<"0x{table.tobytes().hex()}"> : tensor<70000xi32>
      %sum = stablehlo.add %x, %table : tensor<70000xi32>
      return %sum : tensor<70000xi32>
    }}"""
    result = optimize(text, strict=True)
    assert result.report.opaque_ops == opaque
    assert np.array_equal(run(result.stablehlo, table)[0], 2 * table)


@pytest.mark.parametrize("digits", ["00" * 4001, "0g" * 4000])
def test_a_damaged_large_constant_is_refused(monkeypatch, digits):
    monkeypatch.setattr(payloads, "_FEWEST_DIGITS", 1000)
    with pytest.raises(egraph_xla.InputError, match="line 2"):
        optimize(scaled_by(f'dense<"0x{digits}">', 1000))


@pytest.mark.parametrize("constant", ["dense_resource<weights>", "sparse<1, 2.000000e+00>"])
def test_constants_that_are_not_dense_pass_through(constant):
    blob = '"0x040000000000803F00000040"'
    text = scaled_by(constant, 2) + f"{{-# dialect_resources: {{ builtin: {{ weights: {blob} }} }} #-}}"
    result = optimize(text, strict=True)
    assert ops(result.stablehlo) == {"constant": 1, "multiply": 1}
    assert constant in result.stablehlo
    assert (blob in result.stablehlo) == ("resource" in constant)


def test_a_dump_folder_and_its_snapshot(tmp_path):
    script = "from tests.support import *; jax.jit(chain)(*CHAIN).block_until_ready(); jax.jit(jax.numpy.tanh)(1.0)"
    flags = f"--xla_dump_to={tmp_path / 'dump'} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto --xla_dump_hlo_snapshots"
    subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
        cwd=ROOT,
        check=True,
    )
    assert command("optimize", tmp_path / "dump", "-o", tmp_path / "out", "--no-tune").returncode == 0
    (written,) = (tmp_path / "out").glob("*jit_chain.mlir")
    assert "-> tensor<256x256xf32>" not in fast_path(written.read_text())
    assert_close(run(written.read_text(), *CHAIN), chain(*CHAIN))
    (snapshot,) = (tmp_path / "dump").glob("*jit_chain*snapshot*")
    assert [a.tobytes() for a in load(snapshot).arguments] == [a.tobytes() for a in CHAIN]
    assert egraph_xla.bench(snapshot, rounds=3, seconds=0.05).status == "ok"


def entry(body):
    return f"HloModule m\nENTRY e {{\n{body}\n}}".encode()


BROKEN = {
    "empty": (b"", "empty"),
    "truncated": (TEXT[:300].encode(), "line"),
    "truncated hlo": (HLO[:-40].encode(), "error"),
    "binary": (bytes(range(256)), "no known format"),
    "truncated gzip": (gzip.compress(TEXT.encode())[:-20], "gzip"),
    "truncated bytecode": (b"ML\xefR\x0dMLIR22\x00\x01", ""),
    "no function": (b"module {}", "no function"),
    "ill typed": (TEXT.replace("-> tensor<256x256xf32>", "-> tensor<256x255xf32>").encode(), "line"),
    "elided": (entry("ROOT c = f32[100] constant({...})"), "--xla_dump_large_constants"),
    "parameter gap": (entry("a = f32[] parameter(0)\nb = f32[] parameter(2)\nROOT c = f32[] add(a, b)"), ""),
    "not a tuple": (entry("a = f32[] parameter(0)\nROOT c = f32[] get-tuple-element(a), index=0"), ""),
    "impossible reshape": (entry("a = f32[4] parameter(0)\nROOT c = f32[5] reshape(a)"), ""),
    "deep": (b"module attributes {a = " + b"[" * 100_000, "nest deeper"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_broken_input_names_the_file_and_the_cause(tmp_path, kind):
    data, cause = BROKEN[kind]
    (tmp_path / "broken").write_bytes(data)
    with pytest.raises(egraph_xla.InputError, match=f"(?s)broken: .*{cause}"):
        optimize(tmp_path / "broken")


def test_a_gzip_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_INPUT_BYTES", 1 << 20)
    with pytest.raises(egraph_xla.InputError, match="larger than the limit"):
        optimize(gzip.compress(b" " * (2 << 20)))


def test_recursion_is_a_reported_fallback():
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> { %0 = call @main(%x) : (tensor<f32>) -> tensor<f32>\n return %0 : tensor<f32> }"
    result = optimize(text)
    assert "nest more than" in result.report.fallback
    assert not ops(result.stablehlo)


def damaged(data, draw):
    at = draw.randrange(len(data))
    return (
        data[:at]
        + draw.choice([b"", draw.randbytes(1), data[draw.randrange(len(data)) :][:9]])
        + data[at + draw.randrange(6) :]
    )


def test_our_parsers_only_raise_their_own_errors():
    draw, outcomes = random.Random(0), set()
    snapshot = field(1, field(1, xla.hlo_text_to_proto(HLO))) + field(
        2, field(1, b"\x10\x0b\x1a\x01\x02") + field(8, bytes(8))
    )
    assert protobuf.unwrap_module(snapshot)[1][0].tolist() == [0, 0]
    for _ in range(2000):
        try:
            outcomes.add(type(protobuf.unwrap_module(snapshot[:-30] + damaged(snapshot[-30:], draw))))
        except ValueError:
            outcomes.add(ValueError)
    rules = (ROOT / "rules/exact/windows.egg").read_bytes()
    for _ in range(600):
        outcomes.add(
            bool(compile_file(RuleText(ROOT / "x.egg", None, damaged(rules, draw).decode(errors="replace"))).problems)
        )
    assert outcomes == {tuple, ValueError, True, False}


def test_files_of_other_frameworks_name_the_way_in(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x09\x12\x07pytorch\x1a\x032.5:\x00")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    for name, way in (("model.onnx", "ONNX model.*JAX function"), ("model.pt", "PyTorch file.*torchax")):
        with pytest.raises(egraph_xla.InputError, match=f"{name}: .*{way}"):
            egraph_xla.optimize(tmp_path / name)


REACTANT = r"""module @reactant_project... attributes {mhlo.num_partitions = 1 : i64, enzymexla.kind = #enzymexla<kind A>} {
  llvm.func @malloc(i64) -> !llvm.ptr
  llvm.module_flags [#llvm.mlir.module_flag<warning, "Dwarf Version", 2 : i32>]
  "enzymexla.table"() {sym_name = "table"} : () -> ()
  func.func private @"Const{typeof(\E2\88\87f)}(Main.f)_autodiff"(%a: VECTOR) -> VECTOR attributes {enzymexla.memory_effects = []} {
    %0 = stablehlo.abs %a {enzymexla.non_negative = [#enzymexla<guaranteed GUARANTEED>]} : VECTOR
    return %0 : VECTOR }
  func.func @main(%a: MATRIX {enzymexla.symmetric_matrix = #enzymexla<guaranteed UNKNOWN>}, %v: VECTOR {tf.aliasing_output = 0 : i32}) -> VECTOR {
    %0 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0] : (MATRIX, MATRIX) -> MATRIX
    %1 = stablehlo.dot_general %0, %v, contracting_dims = [1] x [0] : (MATRIX, VECTOR) -> VECTOR
    %2 = call @"Const{typeof(\E2\88\87f)}(Main.f)_autodiff"(%1) : (VECTOR) -> VECTOR
    return %2 : VECTOR } }""".replace("MATRIX", "tensor<256x256xf32>").replace("VECTOR", "tensor<256xf32>")


def test_what_another_front_end_adds_passes_through_and_is_kept_from_xla():
    result, (a, _, v) = optimize(REACTANT, strict=True), CHAIN
    assert "regroup-products" in used_rules(result.report)
    for own in ("<kind A>", "@malloc", "Dwarf", "enzymexla.table", "guaranteed GUARANTEED", "guaranteed UNKNOWN"):
        assert own in result.stablehlo
    assert "input_output_alias" in result.hlo
    assert_close(run(result.serialize("portable"), a, v), [abs(a @ a @ v)])
    assert egraph_xla.bench(REACTANT, tune=False, rounds=1, seconds=0.01).status == "ok"
