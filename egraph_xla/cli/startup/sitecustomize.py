"""Runs before the user's script. It arranges the installation, and leaves no other trace."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    folder = os.path.dirname(__file__)
    request = json.loads(os.environ.pop("EGRAPH_XLA_RUN"))
    del os.environ["PYTHONPATH"]
    os.environ.update(request["environment"])
    sys.path[sys.path.index(folder)] = home = request["home"]
    import_module("egraph_xla")
    sys.path.remove(home)
    import_module("egraph_xla.cli.script").install_with_jax(request["options"], request["report"])
    # The machine may have a module of this name too.
    own = sys.modules.pop(__name__)
    sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else own


if __name__ == "sitecustomize":
    _start()
