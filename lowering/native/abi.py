"""How XLA calls a kernel. The layouts are those of `xla/ffi/api/c_api.h`, which jaxlib ships."""

import mmap
from collections.abc import Sequence
from importlib import resources

Aliases = tuple[tuple[int, int], ...]  # each a result, and the argument that it overwrites

ENTRY = "kernel"
_FRESH_BYTES, _HUGE_PAGE = 16 << 20, 2 << 20  # the C library tends to map such a block afresh in each call
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")
_PAUSES = {"x86": "pause", "aarch64": "isb", "arm64": "isb"}  # what a thread runs while it waits

# XLA first asks for the version, through an extension of type 1.
_ENTRY = """
%List = type {{i64, ptr, i64, ptr, ptr}}
%Frame = type {{i64, ptr, ptr, ptr, i32, %List, %List}}
%Buffer = type {{i64, ptr, i32, ptr}}
%Extension = type {{i64, i32, ptr, ptr}}
%Metadata = type {{i64, {{i64, ptr, i32, i32}}}}

declare void @team_run(ptr, ptr, i64, ptr, ptr, ptr) nounwind
declare i32 @madvise(ptr, i64, i32) nounwind
declare void @team_close(ptr) nounwind
declare ptr @scratch_borrow(i64, ptr) nounwind
declare void @scratch_return(ptr, i64, ptr) nounwind

define internal ptr @data(ptr %list, i64 %position) alwaysinline nounwind memory(read) {{
  %buffer = call ptr @entry(ptr %list, i64 %position)
  %field = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %field
  ret ptr %data
}}

define internal ptr @entry(ptr %table, i64 %position) alwaysinline nounwind memory(read) {{
  %entry = getelementptr ptr, ptr %table, i64 %position
  %pointer = load ptr, ptr %entry
  ret ptr %pointer
}}

define ptr @{name}(ptr %frame) nounwind {{
  %team = alloca [2 x ptr]
  %extension_field = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension_field
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %run, label %look
look:
  %type_field = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type_field
  %is_question = icmp eq i32 %type, 1
  br i1 %is_question, label %answer, label %run
answer:
  %metadata_field = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata_field
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1, i32 2
  store <2 x i32> <i32 0, i32 3>, ptr %version, align 4
  ret ptr null
run:
  %arguments_field = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %results_field = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %arguments = load ptr, ptr %arguments_field
  %results = load ptr, ptr %results_field
  {before}
  %handle = insertvalue [2 x ptr] zeroinitializer, ptr %frame, 0
  store [2 x ptr] %handle, ptr %team
  call void @body(ptr %arguments, ptr %results, ptr %scratch, ptr %team)
  call void @team_close(ptr %team)
  {after}
  ret ptr null
}}
"""


def address(buffers: str, position: int) -> str:
    """The instruction that gives one of the "arguments" or "results"."""
    return f"call ptr @data(ptr %{buffers}, i64 {position})"


def runtime(triple: str) -> str:
    """The functions that all kernels share."""
    files = ("team.ll", "scratch.ll") if _HAS_HUGE_PAGES else ("team.ll",)
    text = "".join(resources.files(__package__).joinpath(name).read_text() for name in files)
    values = {name: getattr(mmap, name, 0) for name in ("MADV_HUGEPAGE", "MADV_FREE")} | {"HUGE_PAGE_BYTES": _HUGE_PAGE}
    values["PAUSE"] = next((own for start, own in _PAUSES.items() if triple.startswith(start)), "")
    for name, value in values.items():
        text = text.replace(name, str(value))
    return text


def with_entry(functions: str, result_bytes: Sequence[int], scratch_bytes: int) -> str:
    """The scratch memory is one more result, so XLA accounts for it, and calls can overlap."""
    of_xla, after = address("results", len(result_bytes)), ""
    before = f"%scratch = {of_xla}"
    if _is_fresh(scratch_bytes):
        loan = f"i64 {scratch_bytes + -scratch_bytes % _HUGE_PAGE}, ptr %of_xla"
        before = f"%of_xla = {of_xla}\n  %scratch = call ptr @scratch_borrow({loan})"
        after = f"call void @scratch_return(ptr %scratch, {loan})"
    before += "".join(_in_huge_pages(at, size) for at, size in enumerate(result_bytes) if _is_fresh(size))
    return _ENTRY.format(name=ENTRY, before=before, after=after) + functions


def _is_fresh(size: int) -> bool:
    return _HAS_HUGE_PAGES and size >= _FRESH_BYTES


def _in_huge_pages(result: int, size: int) -> str:
    """Faults of small pages take longer than most work on them. NumPy asks for the same."""
    return f"""
  %start{result} = {address("results", result)}
  %number{result} = ptrtoint ptr %start{result} to i64
  %past{result} = add i64 %number{result}, {_HUGE_PAGE - 1}
  %rounded{result} = and i64 %past{result}, {-_HUGE_PAGE}
  %page{result} = inttoptr i64 %rounded{result} to ptr
  call i32 @madvise(ptr %page{result}, i64 {(size // _HUGE_PAGE - 1) * _HUGE_PAGE}, i32 {mmap.MADV_HUGEPAGE})"""
