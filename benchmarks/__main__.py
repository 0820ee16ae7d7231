"""Runs one benchmark. `python benchmarks NAME --help` lists its options."""

import argparse
import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from harness import TRANSPORTS
from workloads import WORKLOADS

FOLDER = Path(__file__).parent
# The functions that are benchmarks, by module. The parameters of each are its options.
MODULES = {
    "compare": "compare",
    "video": "video",
    "sources": "sources",
    "cores": "gil per_core cores_jpeg cores_trainers",
    "conditions": "trainers distance busy tls compression cold waiting",
    "streaming": "stream_rates stream_ranks stream_start stream_mixing",
    "memory": "epochs scaling limits load shard_memory",
    "preparing": "files tables conversations best_fit",
    "growing": "parts small_files",
    "features": "filters weights packing whole_documents grouping mixtures samplers",
    "budgets": "max_tokens max_tokens_training max_tokens_start",
    "fleets": "shards sleeping",
    "commit": "commit",
    "gpu_job": "gpu",
}
BENCHMARKS = {
    function.replace("_", "-"): (module, function)
    for module, functions in MODULES.items()
    for function in functions.split()
}


def summary(module, function):
    """The first line of a function's docstring. Importing it would need the module's packages."""
    nodes = ast.parse((FOLDER / f"{module}.py").read_text()).body
    (found,) = (node for node in nodes if getattr(node, "name", None) == function)
    return ast.get_docstring(found).splitlines()[0]


def option(name, default):
    """How argparse reads a parameter. A tuple of words is a choice among them."""
    if isinstance(default, bool):
        return {"action": "store_true"}
    if not isinstance(default, tuple):
        return {"type": type(default), "help": f"default: {default}"}
    if not default:
        return {"nargs": "+"}
    several = {"nargs": "+", "help": f"default: {' '.join(map(str, default))}"}
    if not isinstance(default[0], str):
        return several | {"type": type(default[0])}
    others = {"workloads": WORKLOADS, "transports": TRANSPORTS}.get(name, ())
    return several | {"choices": list(dict.fromkeys([*default, *others]))}


def parser_for(command, description):
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(command, description=description, formatter_class=formatter)


def run(name, arguments):
    module, function = BENCHMARKS[name]
    benchmark = getattr(importlib.import_module(module), function)
    parser = parser_for(f"python benchmarks {name}", inspect.getdoc(benchmark))
    for key, parameter in inspect.signature(benchmark).parameters.items():
        flag, default = f"--{key.replace('_', '-')}", parameter.default
        parser.add_argument(flag, default=default, **option(key, default))
    benchmark(**vars(parser.parse_args(arguments)))


def run_all():
    """Each benchmark has a new process, since some must fork before gRPC is in use."""
    for name in BENCHMARKS:
        if name != "gpu":
            print(f"\n## {name}", flush=True)
            if status := subprocess.call([sys.executable, FOLDER, name]):
                sys.exit(status)


def main():
    summaries = {name: summary(*place) for name, place in BENCHMARKS.items()}
    summaries["all"] = "Every benchmark that needs no GPU, with its defaults."
    listing = "\n".join(f"  {name:21}{text}" for name, text in summaries.items())
    parser = parser_for("python benchmarks", f"{__doc__}\n\n{listing}")
    parser.add_argument("name", choices=summaries, metavar="NAME")
    name = parser.parse_args(sys.argv[1:2]).name
    if name == "all":
        parser.parse_args()
        run_all()
    else:
        run(name, sys.argv[2:])


if __name__ == "__main__":
    main()
