"""Traces the programs to FOLDER/SET/NAME.mlir, with the inputs in NAME.npz. It needs `requirements.txt` installed."""

import argparse
import importlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from experiments.programs import SET_NAMES
from experiments.programs.building import SETS, Program, prepare


def trace(name: str, program: Program, folder: Path, target: str) -> None:
    jax.config.update("jax_enable_x64", program.x64)
    jax.config.update("jax_default_matmul_precision", None)  # an earlier program's library may have raised it
    prepare(name, target)
    function, arguments = program.build()
    leaves, tree = jax.tree.flatten(arguments)
    inputs = [np.asarray(jnp.asarray(leaf)) for leaf in leaves]
    flat = jax.jit(lambda *own: jax.tree.leaves(function(*jax.tree.unflatten(tree, own))), keep_unused=True)
    text = flat.trace(*inputs).lower(lowering_platforms=("cuda" if target == "gpu" else "cpu",)).as_text()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{name}.npz", allow_pickle=False, **{f"value{i}": own for i, own in enumerate(inputs)})
    (folder / f"{name}.mlir").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of sets or programs")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu", help="a GPU gets larger sizes")
    options = parser.parse_args()
    os.environ |= {"KERAS_BACKEND": "jax", "EQX_ON_ERROR": "nan"}  # Equinox's checks would be host callbacks
    for set_name in SET_NAMES:
        importlib.import_module(f"experiments.programs.{set_name}")
        for name, program in SETS[set_name].items():
            if not options.only or {name, set_name} & set(options.only):
                print(set_name, name, flush=True)
                trace(name, program, options.folder / set_name, options.target)


if __name__ == "__main__":
    main()
