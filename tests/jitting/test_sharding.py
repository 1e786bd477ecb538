import os
import re
import socket
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding

import egraph_xla
from tests.support import ROOT, assert_close, jit, normal, used_rules


def collectives(compiled):
    return Counter(
        re.findall(
            r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", compiled.as_text()
        )
    )


def placed(arrays, specs):
    mesh = Mesh(jax.devices("cpu"), "data")
    return [
        jax.make_array_from_callback(a.shape, NamedSharding(mesh, s), a.__getitem__)
        for a, s in zip(arrays, specs, strict=True)
    ]


def training_step(w, u, x):
    def loss(w):
        return (jnp.abs(jnp.tanh(x @ w @ u)) ** 1.5).mean()

    return w - 0.1 * jax.grad(loss)(w)


def by_jit(function, args, **options):
    fast = jit(function, **options)
    return fast.lower(*args), fast.reports


def by_install(function, args, **options):
    with egraph_xla.install(tune=False, **options) as active:
        return jax.jit(function).lower(*args), active.reports


either_way = pytest.mark.parametrize("way", [by_jit, by_install])


def assert_same_with_no_more_collectives(way, function, args, **options):
    lowered, reports = way(function, args, strict=True, **options)
    ours, plain = lowered.compile(), jax.jit(function).lower(*args).compile()
    assert_close(*([shard.data for shard in compiled(*args).addressable_shards] for compiled in (ours, plain)))
    assert ours.output_shardings.is_equivalent_to(plain.output_shardings, 2)
    assert collectives(ours) <= collectives(plain)
    return reports[-1]


@either_way
@pytest.mark.parametrize(
    "specs", [((), (), ("data",)), ((None, "data"), ("data",), ()), (("data",), (), (None, "data"))]
)
def test_training_step(way, specs):
    args = placed([normal(256, 256) / 16, normal(256, 4) / 16, normal(512, 256)], [jax.P(*spec) for spec in specs])
    assert assert_same_with_no_more_collectives(way, training_step, args).changes


@either_way
def test_a_rewrite_that_proves_local_is_made(way):
    args = placed([normal(512, 256), normal(256, 256), normal(256, 2)], [jax.P("data"), jax.P(), jax.P()])
    for numerics in ("standard", "fast"):  # a check would have the devices agree on its answer
        report = assert_same_with_no_more_collectives(way, lambda a, b, c: a @ b @ c, args, numerics=numerics)
        assert ("regroup-products" in used_rules(report)) == (numerics == "fast")


@either_way
def test_a_rewrite_that_would_communicate_is_not(way):
    args = placed([normal(512, 256), normal(256, 256)], [jax.P(), jax.P(None, "data")])
    assert_same_with_no_more_collectives(way, lambda x, w: jnp.cumsum(x @ w, 0) + (x @ w).sum(0), args)
    (rows,) = placed([normal(4, 4096, 256)], [jax.P("data")])
    assert_same_with_no_more_collectives(way, lambda x: x.sum(0), [rows])


def test_constraints_survive():
    (x,) = placed([normal(64, 64)], [jax.P("data")])
    columns = NamedSharding(x.sharding.mesh, jax.P(None, "data"))
    fast = jit(lambda x: jax.lax.with_sharding_constraint(x.T.T, columns) * 1, strict=True)
    assert fast(x).sharding.is_equivalent_to(columns, 2)
    assert fast.reports[0].changes


def with_own_partitioning(x):
    """Its module holds an address, which differs between hosts."""
    double = custom_partitioning(lambda x: 2 * x)
    double.def_partition(
        lambda mesh, args, out: (mesh, lambda x: 2 * x, out.sharding, (args[0].sharding,)), sharding_rule="i j -> i j"
    )
    return double(jnp.negative(-x))


def host(way, number, port):
    """Host 1 has no time to optimize, and must still run what host 0 made."""
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, number, coordinator_bind_address=f"127.0.0.1:{port}")
    client = egraph_xla.mlir.xla.cluster_client()
    args = placed([normal(64, 64) / 8, normal(64, 4) / 8, normal(4096, 64)], [jax.P(), jax.P(), jax.P("data")])
    if number:
        client.blocking_key_value_get("lowered", 200_000)
    lowered, reports = way(training_step, args, time_limit=1e-6 if number else 600)
    partitioned = way(with_own_partitioning, args[2:], time_limit=1e-6 if number else 600)[0]
    other_platform = jit(lambda x: 2 * (x % 11.0))
    for platform in ("cpu", "cuda"):
        other_platform.trace(jax.ShapeDtypeStruct((4096,), "f4")).lower(lowering_platforms=(platform,))
    assert [report.target for report in other_platform.reports] == ["cpu", "gpu"]
    if not number:
        client.key_value_set("lowered", "yes")
    ours, plain = lowered.compile(), jax.jit(training_step).lower(*args).compile()
    assert_close(*(compiled(*args).addressable_data(0) for compiled in (ours, plain)))
    assert collectives(ours) == collectives(plain) != Counter()
    assert reports[0].changes
    assert "negate" not in partitioned.as_text()
    assert_close(partitioned.compile()(args[2]).addressable_data(0), 2 * args[2].addressable_data(0))
    print(lowered.as_text())


@either_way
def test_two_hosts_compile_the_same_program(way, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import *; host({way.__name__}, {number}, {port})"],
            env=os.environ
            | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(tmp_path / str(number))},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        programs = [process.communicate(timeout=240)[0].partition("module @")[2] for process in hosts]
    finally:
        for process in hosts:
            process.kill()
    assert [process.returncode for process in hosts] == [0, 0]
    assert programs[0] == programs[1] != ""
