"""The declarations, held against the nccl.h of the installed wheel by a compiled probe.

With a header older than the binding's, what the header lacks must be exactly what the version
gates withhold. With a newer one, its additions are let pass.
"""

import ctypes
import functools
import re
import subprocess
from types import SimpleNamespace

import pytest
from binding.support import cc, find_in_wheels, in_wheels

from pynccl import nccl
from pynccl.nccl._prototypes import ARGUMENTS, OTHER_RESULTS, Pointer
from pynccl.nccl._versions import since

INITIALIZERS = {
    "ncclConfig_t": "NCCL_CONFIG_INITIALIZER",
    "ncclCollConfig_t": "NCCL_COLLCONFIG_INITIALIZER",
    "ncclSimInfo_t": "NCCL_SIM_INFO_INITIALIZER",
    "ncclEncryptionConfig_t": "NCCL_ENCRYPTION_CONFIG_INITIALIZER",
}
STRUCTS = [*INITIALIZERS, "ncclUniqueId", "ncclConfigExt_t", "ncclWaitSignalDesc_t"]
# These describe one release, so they differ when the header is another's.
PER_RELEASE = {"NCCL_MINOR", "NCCL_PATCH", "NCCL_VERSION_CODE", "ncclNumResults", "ncclNumTypes"}
PRELUDE = """
#include <nccl.h>
#include <stddef.h>
#include <stdio.h>
#define SHOW(name, value) printf("%s %.17g\\n", name, (double)(value))
#define KIND(x) _Generic((x), float: 'f', int: 'i', unsigned: 'u', unsigned long: 'u', \\
                         const char*: 's', default: '?')
#define VALUE(x) _Generic((x), float: (x), int: (x), unsigned: (x), default: (size_t)(x))
"""
KINDS = {"f": "f", "i": "i", "I": "u", "L": "u", "z": "s"}  # ctypes' codes as KIND's


def parse(text):
    """Pick the names out of nccl.h's own part of the preprocessor's output."""
    pieces = re.split(r'^# \d+ "(.*)".*$', text, flags=re.MULTILINE)
    files = zip(pieces[1::2], pieces[2::2], strict=True)
    own = "".join(body for file, body in files if file.endswith("/nccl.h"))
    macros = dict(re.findall(r"^#define (NCCL_\w+) +(\S.*)$", own, re.MULTILINE))
    code = re.sub(r"^#.*$", "", own, flags=re.MULTILINE)
    code = re.sub(r"__attribute__ *\(\(.*\)\)", "", code)
    flat = re.sub(r"(?<!typedef )(?:struct|union) \{[^{}]*\}", "nested", code)
    return SimpleNamespace(
        version=int(macros["NCCL_VERSION_CODE"]),
        macros=macros,
        members=[
            member.split("=")[0].strip()
            for body in re.findall(r"enum \{([^}]*)\}", code)
            for member in body.split(",")
            if member.strip()
        ],
        types=re.findall(r"typedef [^;{]*?(?:\{[^}]*\})?\s*(\w+);", flat),
        structs={
            name: re.findall(r"(\w+)(?:\[\d+\])?;", body)
            for body, name in re.findall(r"typedef struct \w* ?\{([^}]*)\} *(\w+);", flat)
        },
        functions={
            name: (result, [p.strip() for p in parameters.split(",") if p not in ("", "void")])
            for result, name, parameters in re.findall(r"([\w *]+)\b(nccl\w+)\(([^)]*)\);", code)
        },
    )


def paths(struct, names, prefix=""):
    """(C path, offset, ctypes type) of these fields, and of the fields nested in them."""
    for name, kind in struct._fields_:
        if names is None or name in names:
            offset = getattr(struct, name).offset
            yield prefix + name, offset, kind
            if issubclass(kind, ctypes.Structure | ctypes.Union):
                for path, inner, leaf in paths(kind, None, f"{prefix}{name}."):
                    yield path, offset + inner, leaf


def probe_statements(header):
    for name in [*header.members, *header.numbers]:
        yield f'SHOW("{name}", VALUE({name}));'
    for name in header.sized_types:
        yield f'SHOW("sizeof:{name}", sizeof({name}));'
    for name in set(STRUCTS) & set(header.structs):
        yield f"{{ {name} s = {INITIALIZERS.get(name, '{0}')};"
        for path, _, _ in paths(getattr(nccl, name), header.structs[name]):
            yield f'SHOW("offset:{name}.{path}", offsetof({name}, {path}));'
            yield f'SHOW("sizeof:{name}.{path}", sizeof s.{path});'
            yield f'SHOW("kind:{name}.{path}", KIND(s.{path}));'
            if name in INITIALIZERS:
                yield f'SHOW("initial:{name}.{path}", VALUE(s.{path}));'
        yield "}"


def cuda_folders(scratch):
    """CUDA's headers or, where the wheels lack them, the two handles that nccl.h uses."""
    runtime = find_in_wheels("*/include/cuda_runtime.h")
    compiler = find_in_wheels("*/include/crt/host_config.h")
    if runtime and compiler:
        return [runtime.parent, compiler.parents[1]]
    handles = "#include <stddef.h>\ntypedef struct handle *cudaStream_t, *cudaEvent_t;\n"
    (scratch / "cuda_runtime.h").write_text(handles)
    (scratch / "cuda_fp16.h").touch()
    return [scratch]


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("header")
    folders = [in_wheels("nccl/include/nccl.h").parent, *cuda_folders(scratch)]
    flags = ["-DNCCL_OS_LINUX", *(f"-I{folder}" for folder in folders)]
    # nccl.h uses nothing from CUDA's half-precision headers, which would need yet another wheel.
    flags += [f"-D__CUDA_{name}__" for name in ("FP8_H", "FP16_H", "BF16_H", "BF16_TYPES_EXIST")]
    header = parse(cc(*flags, "-E", "-dD", source="#include <nccl.h>\n"))
    header.exact = header.version == nccl.NCCL_VERSION_CODE
    header.newer = header.version > nccl.NCCL_VERSION_CODE
    header.numbers = [name for name, body in header.macros.items() if body[0] not in '{"']
    # 2.30.4 alone declared the handle as an incomplete struct, and passed pointers to it.
    header.opaque = {"ncclParamHandle_t"} if header.version == 23004 else set()
    header.sized_types = [name for name in header.types if name not in header.opaque]
    probe = scratch / "probe"
    body = "\n".join(probe_statements(header))
    cc(*flags, "-o", probe, source=f"{PRELUDE}int main(void) {{\n{body}\n}}\n")
    lines = subprocess.run([probe], capture_output=True, text=True, check=True).stdout.splitlines()
    header.facts = {name: float(value) for name, value in map(str.split, lines)}
    return header


def test_every_name_of_the_header_is_bound_and_no_other(header):
    declared = {*header.macros, *header.members, *header.types, "NCCL_VERSION"}
    bound = {name for name in dir(nccl) if name.startswith(("nccl", "NCCL_"))}
    if header.version <= nccl.NCCL_VERSION_CODE:
        assert declared - bound == set()
        assert set(header.structs) <= set(STRUCTS)
    if header.version >= nccl.NCCL_VERSION_CODE:
        assert bound - declared == set()


def test_constants_and_enum_members_have_the_headers_values(header):
    names = {*header.members, *header.numbers} & set(dir(nccl))
    names -= set() if header.exact else PER_RELEASE
    assert {"ncclSuccess", "ncclBfloat16", "NCCL_SPLIT_NOCOLOR"} <= names
    assert {n: getattr(nccl, n) or 0 for n in names} == {n: header.facts[n] for n in names}


def test_types_have_the_headers_sizes(header):
    names = set(header.sized_types) & set(dir(nccl))
    names -= set() if header.exact else set(INITIALIZERS)  # those grow
    assert "ncclUniqueId" in names
    sizes = {name: ctypes.sizeof(getattr(nccl, name)) for name in names}
    assert sizes == {name: header.facts[f"sizeof:{name}"] for name in names}


@pytest.mark.parametrize("name", STRUCTS)
def test_struct_has_the_headers_layout(header, name):
    if name not in header.structs:
        pytest.skip(f"NCCL {nccl.version_text(header.version)} has no {name}")
    struct, theirs = getattr(nccl, name), header.structs[name]
    ours = [field for field, _ in struct._fields_]
    shared = None if header.exact else min(len(ours), len(theirs))
    assert ours[:shared] == theirs[:shared]
    for path, offset, kind in paths(struct, theirs):
        assert offset == header.facts[f"offset:{name}.{path}"], path
        assert ctypes.sizeof(kind) == header.facts[f"sizeof:{name}.{path}"], path
        code = KINDS.get(getattr(kind, "_type_", None), "?")
        assert code == chr(int(header.facts[f"kind:{name}.{path}"])), path


@pytest.mark.parametrize(("name", "macro"), INITIALIZERS.items())
def test_initializer_gives_the_headers_values(header, name, macro):
    if name not in header.structs:
        pytest.skip(f"NCCL {nccl.version_text(header.version)} has no {name}")
    struct = getattr(nccl, macro)()
    assert type(struct) is getattr(nccl, name)
    assert (struct.size, struct.version) == (ctypes.sizeof(struct), nccl.NCCL_VERSION_CODE)
    for field, _, _ in paths(type(struct), header.structs[name]):
        if header.exact or field not in ("size", "version"):
            assert (getattr(struct, field) or 0) == header.facts[f"initial:{name}.{field}"], field


def test_gates_admit_exactly_the_headers_functions_and_config_fields(header):
    functions = {name for name in ARGUMENTS if since(name) <= header.version}
    fields = {name for name, _ in nccl.ncclConfig_t._fields_ if since(name) <= header.version}
    for ours, theirs in [(functions, header.functions), (fields, header.structs["ncclConfig_t"])]:
        assert ours - set(theirs) == set()
        assert header.newer or set(theirs) - ours == set()


def as_ctypes(declaration, opaque):
    """The ctypes type that a C type calls for."""
    (base,) = set(re.findall(r"\w+", declaration)) - {"const", "unsigned"}
    stars = declaration.count("*")
    if base in ("void", "char") or base in opaque:
        if not stars:
            return None
        kind, stars = ctypes.c_char_p if base == "char" else ctypes.c_void_p, stars - 1
    elif base.startswith(("nccl", "cuda")):
        kind = getattr(nccl, base)
    else:
        name = base if base == "size_t" else base.removesuffix("_t")
        kind = getattr(ctypes, f"c_{'u' if 'unsigned' in declaration else ''}{name}")
    return functools.reduce(lambda target, _: ctypes.POINTER(target), range(stars), kind)


def test_functions_have_the_headers_prototypes(header):
    ours, theirs = {}, {}
    for name in set(ARGUMENTS) & set(header.functions):
        result, parameters = header.functions[name]
        declarations = [result, *(re.sub(r"\w+$", "", parameter) for parameter in parameters)]
        theirs[name] = [as_ctypes(declaration, header.opaque) for declaration in declarations]
        ours[name] = [
            ctypes.POINTER(kind.target) if isinstance(kind, Pointer) else kind
            for kind in (OTHER_RESULTS.get(name, nccl.ncclResult_t), *ARGUMENTS[name])
        ]
    assert len(ours) > 25
    assert ours == theirs
