"""Reads the parts of Metal source that are not C++: kernel signatures and threadgroup variables."""

import re

BUILT_INS = {
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "thread_position_in_grid",
    "threads_per_grid",
    "thread_position_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
}
ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\((.*?)\))?\s*\]\]")
KERNEL_SIGNATURE = re.compile(r"\[\[kernel\]\]\s+void\s+(\w+)\((.*?)\)\s*\{", re.DOTALL)
THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\s+(\w+)\s+(\w+)((?:\[[^\]]+\])*);")


def strip_comments(source):
    return re.sub(r"//.*", "", source)


def parse_kernels(source):
    """Maps each kernel's name to the text of its parameters."""
    matches = KERNEL_SIGNATURE.findall(strip_comments(source))
    return {name: parameters.split(",") for name, parameters in matches}


def translate_to_cpp(source, kernel):
    """Returns C++ with an `entry` that calls `kernel`, which may have template arguments."""
    arguments = []
    for position, parameter in enumerate(parse_kernels(source)[kernel.partition("<")[0]]):
        attribute = ATTRIBUTE.search(parameter)
        if attribute and attribute[1] != "buffer":
            arguments.append(f"context->{attribute[1]}")
            continue
        argument_class = "ReferenceArgument" if "&" in parameter else "BufferArgument"
        arguments.append(f"{argument_class}{{{attribute[2] if attribute else position}}}")

    def declare_threadgroup_variable(match):
        type_name = f"{match[1]}{match[3]}"
        memory = f"emulator_threadgroup_memory({match.start()}, sizeof({type_name}))"
        return f"auto& {match[2]} = *({match[1]}(*){match[3]}){memory};"

    body = ATTRIBUTE.sub("", THREADGROUP_VARIABLE.sub(declare_threadgroup_variable, source))
    call = f"{kernel}({', '.join(arguments)});"
    entry = f'extern "C" void entry(const ThreadContext* context) {{ {call} }}'
    return f'#include "entry.h"\n{body}\n{entry}\n'
