"""Every call into a private part of jax or jaxlib, but for those of `dispatch.py`.

Each name is looked up when it is used, so one that has moved fails only the work that needs it.
"""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import mlir as extend_mlir
from jax.extend.mlir import ir

Nest = Any  # None for an array, a tuple of nests for a tuple

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_SAMPLERS = [os.path.join(_JAX_FOLDER, "_src", name) for name in ("random", "prng.py")]
_CONTROL_FLOW = ("jit(scan)", "jit(while)", "jit(cond)")  # JAX's own functions, around the user's code
MOVED = (ImportError, AttributeError, LookupError, TypeError)  # how a change in JAX shows


def _mlir() -> Any:
    return import_module("jax._src.interpreters.mlir")


def _hlo() -> Any:
    return import_module("jaxlib._hlo")


def make_context() -> Any:
    """One of our own, where newer versions of JAX would share theirs. It admits the dialects of other front ends."""
    context = getattr(_mlir(), "_create_ir_context", _mlir().make_ir_context)()
    context.enable_multithreading(False)  # after a fork, a child would wait for good on threads that it lacks
    context.allow_unregistered_dialects = True
    return context


def hlo_text_to_proto(text: str) -> bytes:
    return bytes(_hlo().hlo_module_from_text(text).as_serialized_hlo_module_proto())


def hlo_proto_to_bytecode(proto: bytes) -> bytes:
    return bytes(extend_mlir.hlo_to_stablehlo(proto))


def hlo_signature(proto: bytes) -> tuple[Nest, Nest]:
    """How the entry computation's parameters and its result nest."""

    def nest(shape: Any) -> Nest:
        return tuple(map(nest, shape.tuple_shapes())) if shape.is_tuple() else None

    shape = _hlo().XlaComputation(proto).program_shape()
    return tuple(map(nest, shape.parameter_shapes())), nest(shape.result_shape())


def bytecode_to_hlo_proto(bytecode: bytes, return_tuple: bool) -> bytes:
    convert = import_module("jaxlib._jax").mlir.mlir_module_to_xla_computation
    computation = convert(bytecode, use_tuple_args=False, return_tuple=return_tuple)
    return bytes(computation.as_serialized_hlo_module_proto())


def hlo_proto_to_text(proto: bytes) -> str:
    options = _hlo().HloPrintOptions()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    return str(_hlo().XlaComputation(proto).as_hlo_module().to_string(options))


def compiled_text(executable: Any) -> str:
    """Without names and locations, so that equal programs have equal texts."""
    options = _hlo().HloPrintOptions.canonical()
    options.print_large_constants, options.print_backend_config = False, True
    return str(executable.hlo_modules()[0].to_string(options)).partition("\n")[2]


def compile_module(
    module: str | bytes,
    devices: Sequence[Any],
    replicas: int = 1,
    shardy: bool = False,
    disabled_passes: str = "",
    callbacks: Sequence[Any] = (),
) -> Any:
    options = import_module("jax._src.compiler").get_compile_options(replicas, len(devices) // replicas)
    options.executable_build_options.use_shardy_partitioner = shardy
    if disabled_passes:
        options.executable_build_options.debug_options.xla_disable_hlo_passes = disabled_passes
    device_list = import_module("jax._src.lib").xla_client.DeviceList(tuple(devices))
    if callbacks:  # only a parsed module can have them
        parsed = ir.Module.parse(module, make_context())
        return devices[0].client.compile_and_load(parsed, device_list, options, list(callbacks))
    return devices[0].client.compile_and_load(module, device_list, options)


def load_executable(serialized: bytes, options: Any, device: Any, callbacks: Sequence[Any]) -> Any:
    """One that another process has compiled."""
    return device.client.deserialize_executable(serialized, assign_device(options, device), options, list(callbacks))


def assign_device(options: Any, device: Any) -> Any:
    """Points another process's options at a device of this one, and returns that as XLA's list."""
    client = import_module("jax._src.lib").xla_client
    options.device_assignment = client.DeviceAssignment.create(np.array([[device.id]]))
    return client.DeviceList((device,))


def compile_without_loading(module: str, device: Any) -> Any:
    """For a device of a topology, which can run nothing."""
    options = import_module("jax._src.compiler").get_compile_options(1, 1)
    device_list = import_module("jax._src.lib").xla_client.DeviceList((device,))
    return device.client.compile(ir.Module.parse(module, make_context()), device_list, options)


@cache
def bind_lapack() -> None:
    """LAPACK's kernels are bound lazily, and calling an unbound one kills the process."""
    jax.jit(jax.numpy.linalg.cholesky).trace(jax.ShapeDtypeStruct((2, 2), "float32")).lower(lowering_platforms=("cpu",))


def cluster_client() -> Any:
    """The key-value store that `jax.distributed` shares between hosts, or None."""
    state = import_module("jax._src.distributed").global_state
    return state.client if state.num_processes > 1 else None


def is_one_of_several_hosts() -> bool:
    """Also true if that cannot be told."""
    with contextlib.suppress(*MOVED):
        return cluster_client() is not None
    return True


def hide_from_tracebacks(path: str) -> None:
    """Keeps a file's frames out of the source locations that JAX records."""
    with contextlib.suppress(*MOVED):
        import_module("jax._src.source_info_util").register_exclusion(path)


hide_from_tracebacks(__file__)


class Lowering(NamedTuple):
    module: Any
    platform: str
    is_symbolic: bool = False  # in its shapes or its platform
    is_one_operation: bool = False  # one of JAX's own functions, called eagerly
    is_a_draw: bool = False  # such a function, from `jax.random`
    is_for_inspection: bool = False
    is_for_export: bool = False
    constants: Sequence[Any] = ()  # that JAX passes as arguments
    source: str = ""  # where its function is defined, such as "model.py:12"
    longest_scan: int = 0  # in trips, among those in no other loop
    failure: Exception | None = None  # why the rest is not known


def _described(name: str, jaxpr: Any, keywords: dict[str, Any], result: Any) -> Lowering:
    platforms, jaxpr = keywords["platforms"], getattr(jaxpr, "jaxpr", jaxpr)
    try:
        hoisted = import_module("jax._src.core").jaxpr_const_args(jaxpr) if keywords.get("num_const_args") else ()
        return Lowering(
            result.module,
            platforms[0],
            is_symbolic=bool(result.shape_poly_state.dim_vars) or len(platforms) > 1,
            is_one_operation=_JAX_FOLDER in (jaxpr.debug_info.func_src_info or "") and name not in _CONTROL_FLOW,
            is_a_draw=any(own in (jaxpr.debug_info.func_src_info or "") for own in _SAMPLERS),
            is_for_inspection=keywords["lowering_parameters"].override_lowering_rules == (),
            is_for_export=keywords["lowering_parameters"].for_export,
            constants=[value for value, _ in hoisted],
            source=os.path.basename((jaxpr.debug_info.func_src_info or "").partition(" at ")[2]),
            longest_scan=_longest_scan(jaxpr, set()),
        )
    except MOVED as error:
        return Lowering(result.module, platforms[0], failure=error)


def _longest_scan(jaxpr: Any, seen: set[int]) -> int:
    lengths = [0]
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan":
            lengths.append(length if isinstance(length := equation.params["length"], int) else 0)
        elif equation.primitive.name == "jit" and id(inner := equation.params["jaxpr"]) not in seen:
            seen.add(id(inner))
            lengths.append(_longest_scan(inner, seen))
    return max(lengths)


def intercept_lowering(intercept: Callable[[str, Callable[[str], Lowering]], Any]) -> bool:
    """Has `intercept(name, lower)` make every module, and says whether this version of JAX allows that."""
    try:
        home, caller = (import_module(f"jax._src.interpreters.{name}") for name in ("mlir", "pxla"))
        original = home.lower_jaxpr_to_module
        parameters = list(inspect.signature(original).parameters)
        is_known = parameters[:2] == ["module_name", "jaxpr"] and {"platforms", "lowering_parameters"} < {*parameters}
        is_known &= "module" in home.LoweringResult._fields
        if not (is_known and caller.mlir is home and "mlir.lower_jaxpr_to_module(" in inspect.getsource(caller)):
            return False
    except (*MOVED, OSError):
        return False

    @wraps(original)
    def replacement(module_name: str, jaxpr: Any, **keywords: Any) -> Any:
        result: Any = None

        def lower(name: str) -> Lowering:
            nonlocal result
            result = original(name, jaxpr, **keywords)
            return _described(name, jaxpr, keywords, result)

        module = intercept(module_name, lower)
        return result._replace(module=module)

    home.lower_jaxpr_to_module = replacement  # type: ignore[attr-defined]
    return True


def rename_exports(rename: Callable[[str], str]) -> None:
    """Has `rename` give the name of each function that `jax.export` exports."""
    with contextlib.suppress(*MOVED):
        home: Any = import_module("jax._src.export._export")
        original = home._export_lowered

        @wraps(original)
        def replacement(*args: Any, **keywords: Any) -> Any:
            exported = original(*args, **keywords)
            return dataclasses.replace(exported, fun_name=rename(exported.fun_name))

        home._export_lowered = replacement


def constants_of(lowered: Any) -> Sequence[Any]:
    """The closed-over arrays that JAX passes to a `Lowered` before the function's own arguments."""
    constants: Sequence[Any] = lowered._lowering.const_args
    return constants


def platforms_of(lowered: Any) -> Sequence[str]:
    platforms: Sequence[str] = lowered._lowering._platforms
    return platforms


def lower_for_inspection(traced: Any, platform: str) -> Any:
    """As JAX alone would. An empty override tells the hook so, and keeps the result apart in JAX's caches."""
    parameters = _mlir().LoweringParameters(override_lowering_rules=())
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
