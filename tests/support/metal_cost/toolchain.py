"""Compiles Metal source through C++ for OpenCL and SPIR-V, with Mesa's Apple GPU back end.

Debian's packages are unpacked under build/, not installed. Mesa runs with that directory as its
root, in a user namespace, against its own stub of the GPU's kernel driver.
"""

import os
import re
import subprocess
from pathlib import Path

from support.metal_emulator import source as metal
from support.metal_emulator.toolchain import ROOT, run_command

DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = ROOT / "build/metal-cost"
SYSROOT = BUILD_DIRECTORY / "root"

_SUITES = ("trixie", "trixie-backports")
_PACKAGES = ("mesa-drm-shim", "mesa-opencl-icd", "clang-19", "llvm-spirv-19", "opencl-c-headers")
# clang's dependencies for linking and for its C interface.
_UNUSED_PACKAGES = re.compile(r"binutils|libclang1|san\d|(libc|libc6|-14)-dev_")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_BUILT_INS = {
    "threadgroup_position_in_grid": "get_group_id(0)",
    "threadgroups_per_grid": "get_num_groups(0)",
    "thread_position_in_grid": "get_global_id(0)",
    "threads_per_grid": "get_global_size(0)",
    "thread_position_in_threadgroup": "get_local_id(0)",
    "thread_index_in_simdgroup": "get_sub_group_local_id()",
    "simdgroup_index_in_threadgroup": "get_sub_group_id()",
    "simdgroups_per_threadgroup": "get_num_sub_groups()",
}


def install_toolchain():
    """Downloads and unpacks the packages once. Returns Mesa's version."""
    archives, program = BUILD_DIRECTORY / "archives", SYSROOT / "compile_modules"
    if not program.exists():
        for directory in (archives / "partial", BUILD_DIRECTORY / "lists/partial", SYSROOT / "tmp"):
            directory.mkdir(parents=True, exist_ok=True)
        _download_packages(archives)
        for package in archives.glob("*.deb"):
            if not _UNUSED_PACKAGES.search(package.name):
                run_command(["dpkg-deb", "--extract", package, SYSROOT])
        for directory in ("dev/dri", "proc", "sys"):
            (SYSROOT / directory).mkdir(parents=True, exist_ok=True)
        (SYSROOT / "dev/null").touch()  # The stub opens it in place of the GPU.
        flags = [f"-I{SYSROOT}/usr/include", "-Wl,--allow-shlib-undefined", "-o", program]
        loader = SYSROOT / _LIBRARIES / "libOpenCL.so.1"
        run_command([os.environ.get("CC", "cc"), DIRECTORY / "compile_modules.c", loader, *flags])
    return next(archives.glob("mesa-opencl-icd_*")).name.split("_")[1].partition("-")[0]


def _download_packages(archives):
    """Uses the system's Debian mirror, with package lists and a status file of its own."""
    mirrors = run_command(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    )
    mirror = next(uri for uri in mirrors.split() if uri.endswith("/debian/"))
    key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    (BUILD_DIRECTORY / "sources.list").write_text(
        "".join(f"deb {key} {mirror} {suite} main\n" for suite in _SUITES)
    )
    (BUILD_DIRECTORY / "status").touch()
    settings = {
        "Dir::Etc::SourceList": BUILD_DIRECTORY / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State": BUILD_DIRECTORY,
        "Dir::State::Lists": BUILD_DIRECTORY / "lists",
        "Dir::State::Status": BUILD_DIRECTORY / "status",
        "Dir::Cache": BUILD_DIRECTORY,
        "Dir::Cache::Archives": archives,
        "Acquire::Languages": "none",
        "Acquire::GzipIndexes": "false",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run_command([*apt, "update"])
    options = ["--download-only", "--no-install-recommends", f"--target-release={_SUITES[-1]}"]
    run_command([*apt, "install", *options, *_PACKAGES])


def _run_tool(path, *arguments, text=None):
    libraries = SYSROOT / _LIBRARIES
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    return run_command([*loader, SYSROOT / path, *arguments], text)


def translate_to_opencl(source):
    """Turns the kernel's built-in and reference parameters into local variables."""
    source = metal.strip_comments(source).replace(
        "static constant constexpr const", "static constexpr"
    )
    # Mesa ignores this pragma, so the loop's bound gets a zero that is known only at run time.
    source = re.sub(
        r"#pragma nounroll\s+for \([^;]*;[^;]*", r"\g<0> + uint(get_global_offset(0))", source
    )
    # Mesa would upload a constant table to the absent GPU, so tables get a run-time address.
    table = r"#define \2 ((const device \1*)get_global_offset(1))"
    source = re.sub(r"(?m)^constant (\w+) (\w+)\[\d+\] =[^;]*;", table, source)
    ((name, parameters),) = metal.parse_kernels(source).items()
    arguments, variables = [], []
    for parameter in parameters:
        attribute, declaration = (
            metal.ATTRIBUTE.search(parameter)[1],
            metal.ATTRIBUTE.sub("", parameter),
        )
        if attribute != "buffer":
            variables.append(f"{declaration} = {_BUILT_INS[attribute]};")
            continue
        type_name, variable = declaration.replace("&", "*").rsplit(maxsplit=1)
        arguments.append(f"{type_name} {variable}_buffer")
        variables.append(f"{declaration} = {'*' * ('&' in declaration)}{variable}_buffer;")
    signature = f"__kernel void {name}({','.join(arguments)}) {{{''.join(variables)}"
    size = "__attribute__((reqd_work_group_size(128, 1, 1)))"
    return metal.KERNEL_SIGNATURE.sub(f"{size} {signature}", source)


def _sort_blocks(function):
    """SPIR-V requires dominators first, which reverse postorder gives and LLVM's order may not."""
    blocks = {block.partition(":")[0]: block for block in function[2].split("\n\n")}
    postorder, visited = [], set()

    def visit(label):
        visited.add(label)
        for successor in reversed(re.findall(r"label %([\w.-]+)", blocks[label])):
            if successor not in visited:
                visit(successor)
        postorder.append(blocks[label])

    visit(next(iter(blocks)))
    return function[1] + "\n\n".join(reversed(postorder)) + "\n}"


def compile_to_spirv(source, path):
    clang = ["usr/lib/llvm-19/bin/clang", "-cc1", "-triple", "spir64"]
    language = [
        "-xclcpp",
        "-cl-std=clc++2021",
        "-finclude-default-header",
        "-fdeclare-opencl-builtins",
    ]
    includes = [f"-I{DIRECTORY}", f"-I{SYSROOT}/usr/lib/llvm-19/lib/clang/19/include"]
    # Every loop with a constant trip count is unrolled, in both MLX's kernels and this project's.
    options = ["-O2", "-ffp-contract=on", "-Wno-everything", "-mllvm", "-unroll-threshold=4000"]
    ir = _run_tool(
        *clang,
        *language,
        *includes,
        *options,
        "-emit-llvm",
        "-o-",
        text=translate_to_opencl(source),
    )
    # Mesa rejects the source language and loop hints. Reordered values cannot keep their numbers.
    ir = re.sub(r"%(\d+)", r"%v\1", re.sub(r"!opencl\.cxx\.version.*|, !llvm\.loop !\d+", "", ir))
    ir = re.sub(r"^(define [^\n]*\n)(.*?)\n\}", _sort_blocks, ir, flags=re.DOTALL | re.MULTILINE)
    bitcode = path.with_suffix(".bc")
    _run_tool(*clang, "-xir", "-disable-llvm-passes", "-emit-llvm-bc", "-o", bitcode, text=ir)
    _run_tool("usr/bin/llvm-spirv-19", "--spirv-max-version=1.4", bitcode, "-o", path)


def compile_kernels(sources):
    """Returns Mesa's listing for each source. One process compiles all, since it starts slowly."""
    paths = [f"tmp/{index}.spv" for index in range(len(sources))]
    for source, path in zip(sources, paths, strict=True):
        compile_to_spirv(source, SYSROOT / path)
    settings = {
        "RUSTICL_ENABLE": "asahi",
        "AGX_MESA_DEBUG": "shaders,shaderdb",
        "MESA_SHADER_CACHE_DISABLE": "1",
    }
    loader = [f"/{_LIBRARIES}/ld-linux-x86-64.so.2", "--preload", "libasahi_noop_drm_shim.so"]
    command = [
        "unshare",
        "--map-root-user",
        f"--root={SYSROOT}",
        *loader,
        "/compile_modules",
        *paths,
    ]
    result = subprocess.run(
        command,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise RuntimeError(f"Mesa failed with status {result.returncode}:\n{result.stdout[-2000:]}")
    return re.split(r"^MODULE .*", result.stdout, flags=re.MULTILINE)[1:]
