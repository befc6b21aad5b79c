"""Finds what Apple's compiler rejects although C++ accepts it. The target is plain Metal 3.1."""

import json
import re
import subprocess
from collections import defaultdict

from support.metal_emulator import source as metal
from support.metal_emulator.toolchain import CLANG

MAX_BUFFER_INDEX = 30
MAX_THREADGROUP_BYTES = 32 << 10

# With address spaces as attributes and Metal's vectors as clang's, clang finds many errors itself.
_FLAGS = [
    "-std=c++14",
    "-DMETAL_LINT",
    "-fsyntax-only",
    "-flax-vector-conversions=none",
    "-Wno-everything",
    "-Werror=c++17-extensions",
    "-Werror=c++20-extensions",
    "-Werror=implicit-float-conversion",
    "-Werror=c++11-narrowing",
    *("-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=shader"),
]
_BANNED_NODES = {
    "LambdaExpr": "lambda",
    "GotoStmt": "goto",
    "CXXNewExpr": "new",
    "CXXThrowExpr": "throw",
}
_ADDRESS_SPACE = re.compile(r"\b(device|constant|threadgroup|thread)\b")


def lint(source):
    """Returns the set of error messages for the source of one library."""
    source = metal.strip_comments(source)
    errors = set(_find_text_errors(source))
    text = _translate_for_clang(source)
    result = subprocess.run([*CLANG, *_FLAGS, "-"], input=text, capture_output=True, text=True)
    if result.returncode:
        return errors | set(re.findall(r"error: (.*)", result.stderr) or [result.stderr])
    tree, _ = json.JSONDecoder().raw_decode(result.stdout)
    calls = defaultdict(set)
    errors.update(_find_node_errors(tree, text, calls))
    return errors | {"recursion" for function in list(calls) if _is_recursive(function, calls)}


def _find_text_errors(source):
    for header in re.findall(r"#\s*include\s*(\S+)", source):
        if header != "<metal_stdlib>":
            yield f"include of {header}"
    for name in re.findall(r"\b(double|long\s+long)\b", source):
        yield f"type {name}"
    for name in re.findall(r"\b(vertex|fragment)\b", source):
        yield f"reserved word {name}"
    for name, _ in metal.ATTRIBUTE.findall(source):
        if name not in {"kernel", "buffer", *metal.BUILT_INS}:
            yield f"unknown attribute {name}"
    for parameters in metal.parse_kernels(source).values():
        attributes = [metal.ATTRIBUTE.search(parameter) for parameter in parameters]
        if not all(attributes):
            yield "kernel parameter without an attribute"
        indices = [int(a[2]) for a in attributes if a and a[1] == "buffer"]
        if max(indices, default=0) > MAX_BUFFER_INDEX:
            yield f"buffer index over {MAX_BUFFER_INDEX}"
        if len(set(indices)) < len(indices):
            yield "buffer index used twice"


def _translate_for_clang(source):
    """Makes threadgroup variables static, as clang requires, and asserts their total size."""
    sizes = []

    def declare(match):
        sizes.append(f"sizeof({match[1]}{match[3]})")
        limit = f"{' + '.join(sizes)} <= {MAX_THREADGROUP_BYTES}"
        return f'static {match[0]} static_assert({limit}, "over 32 KB of threadgroup memory");'

    body = metal.THREADGROUP_VARIABLE.sub(declare, re.sub(r"#\s*include.*", "", source))
    body = metal.ATTRIBUTE.sub("", body)
    return f"#include <metal_stdlib>\nnamespace shader {{\n{body}\n}}\n"


def _get_spelling(node, text):
    """Returns a declaration's text up to its name, or an expression's whole text."""

    def get_offset(location):
        return location.get("expansionLoc", location).get("offset", 0)

    begin, end = (
        get_offset(node["range"]["begin"]),
        get_offset(node.get("loc") or node["range"]["end"]),
    )
    # `thread` expands to nothing, so clang's range starts after it.
    return "thread " * text[:begin].rstrip().endswith("thread") + text[begin:end]


def _find_node_errors(node, text, calls, function=None):
    kind, type_name = node.get("kind"), node.get("type", {}).get("qualType", "")
    if kind is None or (node.get("isImplicit") and kind.endswith("Decl")):
        return
    if kind in _BANNED_NODES:
        yield _BANNED_NODES[kind]
    if kind in ("CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"):
        yield "member function"
    if node.get("bases"):
        yield "derived class"
    if node.get("castKind") == "AddressSpaceConversion":
        yield "cast across address spaces"
    if kind == "FunctionDecl":
        function, type_name = node["id"], re.split(r"\((?!\(|address_space|\d)", type_name)[0]
    if kind in ("FunctionDecl", "ParmVarDecl", "VarDecl", "FieldDecl", "CStyleCastExpr"):
        spelling = _get_spelling(node, text)
        if re.search(r"[*&]", type_name.partition("[")[0]) and not _ADDRESS_SPACE.search(spelling):
            yield f"pointer or reference without an address space: {spelling}"
    if kind == "VarDecl":
        is_threadgroup = spelling.startswith("static threadgroup")
        if function is None and not re.search(r"\bconstant\b", spelling):
            yield "program-scope variable outside the constant address space"
        elif function and node.get("storageClass") == "static" and not is_threadgroup:
            yield "static local"
    if (callee := node.get("referencedDecl", {})).get("kind") == "FunctionDecl":
        calls[function].add(callee["id"])
    for child in node.get("inner", ()):
        yield from _find_node_errors(child, text, calls, function)


def _is_recursive(function, calls):
    seen, pending = set(), list(calls[function])
    while pending:
        if (callee := pending.pop()) not in seen:
            seen.add(callee)
            pending += calls[callee]
    return function in seen
