"""Imports point down the layers, and optional packages are imported late and in few places."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "pynccl"
MODULES = sorted(PACKAGE.rglob("*.py"))

# From the top down. A module may import from its own line and from those below.
LAYERS = [
    "__main__ _cli",
    "_old_pickles",
    "algorithms",
    "_launch",
    "_comm",
    "_arrays",
    "_streams",
    "_engines _watch",
    "_devices",
    "_plans _process",
    "nccl",
    "_ending _errors _glue _stopwatch _system _timeout",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}


@functools.cache
def imports(path):
    """(dotted name, whether it runs when the module is imported), also those for typing alone."""
    package = ["pynccl", *path.relative_to(PACKAGE).parts[:-1]]

    def walk(node, at_import):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            at_import = False
        if isinstance(node, ast.Import):
            yield from ((alias.name, at_import) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            for alias in node.names:
                yield ".".join([*base, *filter(None, [node.module]), alias.name]), at_import
        for child in ast.iter_child_nodes(node):
            yield from walk(child, at_import and not isinstance(node, ast.FunctionDef))

    return list(walk(ast.parse(path.read_text()), True))


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_module_has_a_layer():
    assert {part_of(path) for path in MODULES} - {"__init__"} <= set(DEPTH)


def test_imports_point_down():
    upward = []
    for path in MODULES:
        for name, _ in imports(path) if part_of(path) != "__init__" else ():
            top, _, rest = name.partition(".")
            # A public name, which `pynccl` itself offers, counts as the launch layer's.
            depth = DEPTH.get(rest.partition(".")[0], DEPTH["_launch"])
            if top == "pynccl" and rest != "__version__" and depth < DEPTH[part_of(path)]:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_there_is_no_import_cycle():
    def name_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)

    modules = {name_of(path).removesuffix(".__init__"): path for path in MODULES}

    def module_of(name):
        return name if name in modules or "." not in name else module_of(name.rpartition(".")[0])

    # The package itself imports nothing until one of its names is used.
    graph = {
        module: {module_of(name) for name, _ in imports(path)} - {module, "pynccl"}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(modules)


def test_no_module_reads_the_private_fields_of_another():
    # An Array keeps its one field from users. The others are names of other libraries.
    shared = {
        "_buffer",
        "_replace",
        "_asdict",
        "_fields",
        "_exit",
        "_name",
        "_handle",
        "_current_frames",
        "_get_running_loop",
        "_getframe",
        "_guards",  # PyTorch's
        "_clear_type_cache",
        "_clear_internal_caches",
    }
    found = []
    for path in MODULES:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        found += [
            f"{path.relative_to(PACKAGE)}:{node.lineno} reads {ast.unparse(node)}"
            for node in attributes
            if re.fullmatch("_[a-z].*[^_]", node.attr)
            and node.attr not in own | shared
            and ast.unparse(node.value) != "self"
        ]
    assert found == []


def test_the_teaching_code_uses_the_public_api_only():
    names = [name for path in MODULES if part_of(path) == "algorithms" for name, _ in imports(path)]
    private = {name for name in names if name.startswith("pynccl._")}
    assert private <= {"pynccl._errors.name_ranks"}  # which only words a message


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("cuda.bindings", {"_devices/cuda_driver.py"}),
        ("cuda.pathfinder", {"nccl/_loader.py"}),
        ("cuda.core", set()),
        *((framework, set()) for framework in ["torch", "jax", "cupy", "numba", "standin"]),
    ],
)
def test_optional_packages_are_imported_late_and_in_their_place(package, allowed):
    found = {
        (str(path.relative_to(PACKAGE)), at_import)
        for path in MODULES
        for name, at_import in imports(path)
        if f"{name}.".startswith(f"{package}.")
    }
    assert found == {(path, False) for path in allowed}


def test_only_the_mpi_engine_and_the_launch_layer_import_mpi4py():
    users = {
        str(path.relative_to(PACKAGE))
        for path in MODULES
        if any(name.startswith("mpi4py") for name, _ in imports(path))
    }
    assert {path for path in users if not path.startswith("_launch/")} == {
        "_engines/mpi_library.py"
    }


def test_the_product_does_not_know_the_stand_in():
    sources = [*MODULES, *(PACKAGE.parent / "src").rglob("*.[ch]")]
    words = ["standin", "stand-in", "null_gpu"]
    assert [path for path in sources if any(w in path.read_text().lower() for w in words)] == []


def test_importing_everything_touches_no_gpu_and_no_mpi():
    script = (
        "import sys; from pynccl import *\n"
        "print([name for name in ('cuda.bindings', 'mpi4py') if name in sys.modules],"
        " [name for name in ('libcuda', 'libnccl') if name in open('/proc/self/maps').read()])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "[] []\n"
