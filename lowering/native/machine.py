"""Compiles kernels with llvmlite, and makes them known to XLA. Nothing else imports llvmlite."""

import threading
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import jax

from egraph_xla.lowering.native import abi
from egraph_xla.system import cache as disk

_RUNTIME = "egraph_xla_runtime"
_lock = threading.Lock()
_loaded: dict[str, Any] = {}  # by name. An executable may call one at any time, so none is ever unloaded.


class Processor(NamedTuple):
    """What a kernel is tiled for. It runs on any other too."""

    vector_bytes: int
    registers: int


@cache
def _llvm() -> Any:
    llvm = import_module("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm


@cache
def host() -> tuple[str, str, str]:
    """The target triple, the processor's name, and its features."""
    llvm = _llvm()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def processor() -> Processor:
    triple, _, features = host()
    if "+avx512vl" in features.split(","):
        return Processor(64, 32)
    return Processor(32 if "+avx2" in features.split(",") else 16, 16 if "x86" in triple else 32)


def object_code(ir: str, triple: str, cpu: str, features: str) -> bytes:
    llvm = _llvm()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2, "pic", "small")
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        passes, options = llvm.create_new_module_pass_manager(), llvm.create_pipeline_tuning_options()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


@cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _library(ir: str) -> Any:
    key = disk.digest("object code", ir, host(), _llvm().llvm_version_info)
    if not (code := disk.get(key)):
        disk.put(key, code := object_code(ir, *host()))
    return _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()


@cache
def _runtime() -> Any:
    return _library(abi.runtime(host()[0])).export_symbol("team_run").link(_linker(), _RUNTIME)


def linked(name: str, ir: str) -> int:
    """The address of its entry. Raises RuntimeError if it does not compile or load."""
    if name not in _loaded:
        _runtime()
        _loaded[name] = _library(ir).add_jit_library(_RUNTIME).export_symbol(abi.ENTRY).link(_linker(), name)
    return int(_loaded[name][abi.ENTRY])


@cache
def _registered(name: str, address: int) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")


def register(name: str, ir: str) -> None:
    with _lock:
        _registered(name, linked(name, ir))


@cache
def why_unavailable() -> str:
    """Empty if kernels can run in this process."""
    try:
        with _lock:
            linked("egraph_xla_probe", f"define void @{abi.ENTRY}() {{ ret void }}")
    except ImportError:
        return "llvmlite is not installed"
    except (OSError, RuntimeError, AttributeError) as error:
        return f"machine code cannot be loaded here ({str(error).strip()[:200]})"
    return ""
