"""Every call into a private part of jax or jaxlib."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jax._src import compiler, distributed, source_info_util
from jax._src.lib import xla_client
from jax.extend import mlir as extend_mlir
from jax.interpreters import mlir
from jaxlib import _hlo, _jax

Nest = Any  # None for an array, a tuple of nests for a tuple


def make_context() -> Any:
    return mlir.make_ir_context()


def hlo_text_to_proto(text: str) -> bytes:
    return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def hlo_proto_to_bytecode(proto: bytes) -> bytes:
    return bytes(extend_mlir.hlo_to_stablehlo(proto))


def hlo_signature(proto: bytes) -> tuple[Nest, Nest]:
    """How the entry computation's parameters and its result nest."""

    def nest(shape: Any) -> Nest:
        return tuple(map(nest, shape.tuple_shapes())) if shape.is_tuple() else None

    shape = _hlo.XlaComputation(proto).program_shape()
    return tuple(map(nest, shape.parameter_shapes())), nest(shape.result_shape())


def module_to_hlo_proto(module: Any, return_tuple: bool) -> bytes:
    bytecode = mlir.module_to_bytecode(module)
    computation = _jax.mlir.mlir_module_to_xla_computation(bytecode, use_tuple_args=False, return_tuple=return_tuple)
    return bytes(computation.as_serialized_hlo_module_proto())


def hlo_proto_to_text(proto: bytes) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    return str(_hlo.XlaComputation(proto).as_hlo_module().to_string(options))


def compile_module(
    module: str | bytes, devices: Sequence[Any], replicas: int = 1, shardy: bool = False, disabled_passes: str = ""
) -> Any:
    options = compiler.get_compile_options(replicas, len(devices) // replicas)
    options.executable_build_options.use_shardy_partitioner = shardy
    if disabled_passes:
        options.executable_build_options.debug_options.xla_disable_hlo_passes = disabled_passes
    return devices[0].client.compile_and_load(module, xla_client.DeviceList(tuple(devices)), options)


@cache
def bind_lapack() -> None:
    """LAPACK's kernels are bound lazily, and calling an unbound one kills the process."""
    jax.jit(jax.numpy.linalg.cholesky).trace(jax.ShapeDtypeStruct((2, 2), "float32")).lower(lowering_platforms=("cpu",))


def cluster_client() -> Any:
    """The key-value store that `jax.distributed` shares between hosts, or None."""
    state = distributed.global_state
    return state.client if state.num_processes > 1 else None


def hide_from_tracebacks(path: str) -> None:
    """Keeps a file's frames out of the source locations that JAX records."""
    source_info_util.register_exclusion(path)


def batch_jaxpr(jaxpr: Any, axis: Any, dims: Sequence[Any]) -> Any:
    from jax._src.interpreters.batching import batch_jaxpr2

    return batch_jaxpr2(jaxpr, axis, tuple(dims))


def register_uncached_lowering(primitive: Any, rule: Any) -> None:
    """A cached rule is handed stand-ins for its operands, which hides the shardings of the real ones."""
    mlir.register_lowering(primitive, rule, cacheable=False)
