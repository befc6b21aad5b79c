"""From Linux, compiles the extension for arm64 macOS and links it against MLX's real library.

CMake chooses the sources and flags, as it would on a Mac. Needs Debian's lld-19 and llvm-19.
"""

import json
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import ziglang

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = ROOT / "build/macos"
ZIG = Path(ziglang.__file__).parent
MACOS = "14.0"

# Symbols from neither libSystem nor MLX: libc++ and its ABI, Objective-C, and Python.
SYSTEM_SYMBOL = re.compile(
    r"__Z(N|NK|T[IVSTC]N?|Thn\d+_N|Tv\w+?_N)?(St|Sa|10__cxxabiv1)|__Z(nw|na|dl|da)|__ZTIP?K?[a-z]$"
    r"|___cxa_|___gxx_|___dynamic_cast|_objc_|_sel_|__?Py"
)


def run_command(*command: str | Path, directory: Path = BUILD_DIRECTORY) -> str:
    result = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def fetch_mlx() -> Path:
    release = version("mlx")
    wheel_directory = BUILD_DIRECTORY / f"mlx-{release}"
    platform = f"macosx_{MACOS.replace('.', '_')}_arm64"
    options = (
        "--no-deps",
        "--only-binary=:all:",
        f"--platform={platform}",
        f"--dest={wheel_directory}",
    )
    run_command(sys.executable, "-m", "pip", "download", *options, f"mlx-metal=={release}")
    with zipfile.ZipFile(next(wheel_directory.glob("*.whl"))) as wheel:
        wheel.extractall(
            wheel_directory, [n for n in wheel.namelist() if not n.endswith(".metallib")]
        )
    return wheel_directory / "mlx"


def compile_objects(mlx: Path) -> list[str]:
    # Without -c, CMake links a probe, for which Zig spends minutes building libc++.
    flags = f"-c -target aarch64-macos.{MACOS} -fblocks -isystem {ROOT}/scripts/macos_headers"
    settings = {
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_CXX_COMPILER": f"{ZIG}/zig;c++",
        "CMAKE_CXX_FLAGS": f"{flags} -O1 -g0 -Wno-nullability-completeness",
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_INSTALL_NAME_TOOL": "llvm-install-name-tool-19",
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "Python_EXECUTABLE": sys.executable,
        "MLX_DIR": mlx,
    }
    run_command(
        "cmake",
        "-S",
        ROOT,
        "-B",
        BUILD_DIRECTORY,
        *(f"-D{name}={value}" for name, value in settings.items()),
    )
    units = json.loads((BUILD_DIRECTORY / "compile_commands.json").read_text())
    objects = [
        f"{unit['directory']}/{unit['command'].split(' -o ')[1].split()[0]}" for unit in units
    ]
    for path in objects:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(
            pool.map(
                lambda unit: run_command(
                    "sh", "-c", unit["command"], directory=Path(unit["directory"])
                ),
                units,
            )
        )
    return objects


def link_objects(objects: list[str], mlx: Path) -> None:
    # This lld does not support one of the stub's architectures.
    stub = (ZIG / "lib/libc/darwin/libSystem.tbd").read_text()
    (BUILD_DIRECTORY / "libSystem.tbd").write_text(stub.replace("arm64e.x1-", "arm64e-"))
    undefined = set(
        run_command("llvm-nm-19", "--undefined-only", "--just-symbol-name", *objects).split()
    )
    allowed = [word for name in undefined if SYSTEM_SYMBOL.match(name) for word in ("-U", name)]
    target = ("-arch", "arm64", "-platform_version", "macos", MACOS, MACOS, "-bundle")
    libraries = (mlx / "lib/libmlx.dylib", "libSystem.tbd")
    run_command("ld64.lld-19", *target, *objects, *libraries, *allowed, "-o", "_ext.so")


def main() -> None:
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    mlx = fetch_mlx()
    objects = compile_objects(mlx)
    link_objects(objects, mlx)
    print(f"Linked {len(objects)} objects for arm64 macOS {MACOS} against libmlx.dylib.")


if __name__ == "__main__":
    main()
