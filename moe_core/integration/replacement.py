"""Replaces upstream modules in place, by changing their class. Parameters are not touched.

The new class is created at run time from a `Replacement` and the upstream class, which is matched
by name, so that no model file has to be imported. Before the change, both implementations run on
test modules: copies with the module's settings and small random weights.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, SupportsIndex

from moe_core.integration.patch_report import PatchReport

_mixin_classes: dict[tuple[type, type], type] = {}


class UnsupportedModuleError(ValueError):
    """The module computes something that its replacement does not."""


class Replacement:
    """A mixin that precedes the upstream class. Its class methods also take upstream modules."""

    upstream_package: ClassVar[str]
    upstream_names: ClassVar[tuple[str, ...]]
    """Trailing components of qualified names in `upstream_package`: `Class` or `module.Class`."""
    name_prefix: ClassVar[str] = ""
    """The created class is named with this prefix and the upstream class's name."""

    @classmethod
    def matches(cls, upstream_class: type) -> bool:
        name = get_qualified_name(upstream_class)
        return name.startswith(f"{cls.upstream_package}.") and any(
            name.endswith(f".{suffix}") for suffix in cls.upstream_names
        )

    @classmethod
    def check_module(cls, module: Any) -> None:
        """Raises `UnsupportedModuleError` if the module's settings or children are unsupported."""

    @classmethod
    def create_test_module(cls, module: Any) -> Any:
        """Returns a new copy with the same class and settings, and small, reproducible weights."""
        raise NotImplementedError

    @classmethod
    def run_test_module(cls, module: Any) -> Sequence[Any]:
        """Runs a test module on fixed inputs, and returns every array that it computes."""
        raise NotImplementedError

    @classmethod
    def outputs_match(cls, actual: Any, expected: Any) -> bool:
        """Compares one output of the replacement with the upstream module's."""
        raise NotImplementedError

    @classmethod
    def is_equivalent(cls, module: Any) -> bool:
        """Runs the equivalence check. The result depends on settings, so it is not cached."""
        upstream, replaced = cls.create_test_module(module), cls.create_test_module(module)
        set_class(replaced, create_mixin_class(cls, type(module)))
        outputs = zip(cls.run_test_module(replaced), cls.run_test_module(upstream), strict=True)
        return all(cls.outputs_match(actual, expected) for actual, expected in outputs)

    def prepare(self) -> None:
        """Called by every `replace_modules` that accepts this module, after the class is set."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot import a class that was created at run time.
        return _create_instance, type(self).__bases__, *super().__reduce_ex__(protocol)[2:]


Replacements = Sequence[type[Replacement]]


def replace_modules(
    named_modules: Iterable[tuple[str, Any]], replacements: Replacements, report: PatchReport
) -> None:
    """Replaces each module that one of `replacements` matches, and records it in `report`."""
    for path, module in named_modules:
        try:
            selected_class = select_class(module, replacements)
        except UnsupportedModuleError as error:
            report.skipped[path] = str(error)
            continue
        if selected_class is not None:
            set_class(module, selected_class)
            module.prepare()
            report.replaced[path] = get_upstream_class(selected_class).__name__


def select_class(module: Any, replacements: Replacements) -> Any:
    """Returns the class that `module` should have, or None if no replacement matches its name.

    If several match, as for different upstream releases, the first equivalent one is selected.
    Raises `UnsupportedModuleError` if the module must keep its class.
    """
    module_class = type(module)
    for upstream_class in module_class.__mro__:
        if candidates := [r for r in replacements if r.matches(upstream_class)]:
            break
    else:
        return None
    name = upstream_class.__name__
    is_replaced = isinstance(module, tuple(candidates))
    if not is_replaced and module_class is not upstream_class:
        raise UnsupportedModuleError(f"{module_class.__name__} extends {name}")
    try:
        if is_replaced:
            module_class.check_module(module)
            return module_class
        for candidate in candidates:
            candidate.check_module(module)
            if candidate.is_equivalent(module):
                return create_mixin_class(candidate, upstream_class)
    except UnsupportedModuleError:
        raise
    except Exception as error:  # Another upstream release may fail in any way.
        raise UnsupportedModuleError(f"checking {name} raised {error!r}") from error
    raise UnsupportedModuleError(f"{name} and its replacement give different outputs")


def create_mixin_class(replacement: Any, upstream_class: Any) -> Any:
    """Returns the same class for the same arguments."""
    if (bases := (replacement, upstream_class)) not in _mixin_classes:
        name = replacement.name_prefix + upstream_class.__name__
        _mixin_classes.setdefault(bases, type(name, bases, {"__module__": replacement.__module__}))
    return _mixin_classes[bases]


def get_upstream_class(replaced_class: type) -> Any:
    """Returns the class that `create_mixin_class` combined with a replacement."""
    return next(
        base.__bases__[-1]
        for base in replaced_class.__mro__
        if issubclass(base, Replacement) and base.matches(base.__bases__[-1])
    )


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def set_class(module: object, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # Both frameworks override `__setattr__`.


def _create_instance(replacement: type, upstream_class: type) -> Any:
    cls = create_mixin_class(replacement, upstream_class)
    return cls.__new__(cls)
