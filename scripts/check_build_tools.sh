#!/bin/sh
# Usage: check_build_tools.sh PYTHON CXX
# Prints one line if either cannot build the extension, and nothing otherwise.
python=$1 compiler=$2

run_python() { $python -c "$1" 2>/dev/null; }

if ! version=$(run_python 'import platform; print(platform.python_version())'); then
  echo "$python does not run. Install Python 3.12 or newer, or pass PYTHON=PATH to make"
elif ! run_python 'import sys; sys.exit(sys.version_info < (3, 12))'; then
  echo "$python is Python $version, but 3.12 or newer is required. Pass PYTHON=PATH to make"
elif ! run_python 'import ensurepip'; then
  echo "$python cannot create a virtual environment. Install it (Debian: python3-venv)"
elif ! test -f "$(run_python 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"; then
  echo "$python has no Python.h. Install its headers (Debian: python3-dev)"
elif ! echo '#include <numbers>' | $compiler -std=c++20 -fsyntax-only -x c++ - 2>/dev/null; then
  echo "$compiler is missing or lacks C++20. Install g++ or Xcode's tools, or pass CXX=PATH to make"
fi
