"""Finds a model's repeated blocks, and the modules that a wrap policy chooses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from shardline._errors import InputError

LISTS = (nn.ModuleList, nn.ModuleDict)  # containers that are never called


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that transformers names as blocks, or that a container repeats."""
    named = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}

    def is_named(module: nn.Module) -> bool:
        return type(module).__name__ in named

    def search(parent: nn.Module, containers: tuple[type, ...], inside: bool) -> Iterator[Any]:
        children = [child for child in parent.children() if has_parameters(child)]
        counts = Counter(map(type, children))
        if isinstance(parent, containers):
            inside |= any(count > 1 for count in counts.values())
            inside |= isinstance(parent, nn.ModuleList) and len(children) == 1
        for child in children:
            repeated = inside and not isinstance(child, LISTS)
            if is_named(child) or (repeated and not any(map(is_named, child.modules()))):
                yield child
            else:
                yield from search(child, containers, inside and isinstance(child, LISTS))

    blocks = list(search(model, (*LISTS, nn.Sequential), False))
    blocks = list(dict.fromkeys(blocks or search(model, (nn.Module,), False)))
    # A list of norms is not worth a collective for each.
    return [each for each in blocks if any(p.ndim > 1 for p in each.parameters())] or blocks


def by_size(module: nn.Module, least: int, chosen: list[nn.Module]) -> int:
    """Chooses from the inside out. Returns how many parameters are left in no unit."""
    left = sum(each.numel() for each in module.parameters(recurse=False))
    left += sum(by_size(child, least, chosen) for child in module.children())
    if left < least or isinstance(module, LISTS):
        return int(left)
    chosen.append(module)
    return 0


def choose_units(model: nn.Module, wrap: Any) -> list[nn.Module]:
    """The modules that head a unit, besides the model itself."""
    if wrap is None or wrap == "block":
        return find_blocks(model)
    if wrap == "root":
        return []
    if isinstance(wrap, str) and wrap.startswith("size:"):
        if not wrap[5:].isdecimal() or int(wrap[5:]) < 1:
            raise InputError(f"wrap={wrap!r} needs a number of parameters, such as 'size:1000000'")
        chosen: list[nn.Module] = []
        by_size(model, int(wrap[5:]), chosen)
        return chosen

    def matches(rule: Any, name: str, module: nn.Module) -> bool:
        if isinstance(rule, str):  # as in a path, * stays within one part of the name
            parts, patterns = name.split("."), rule.split(".")
            return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))
        if isinstance(rule, type):
            return isinstance(module, rule)
        if isinstance(rule, nn.Module):
            return module is rule
        if callable(rule):
            return bool(rule(module))
        raise InputError(f"wrap takes a glob, classes, modules or a predicate, not {rule!r}")

    several = isinstance(wrap, Iterable) and not isinstance(wrap, str | nn.Sequential)
    chosen = []
    for rule in wrap if several else [wrap]:
        found = [each for name, each in model.named_modules() if matches(rule, name, each)]
        if not found:
            raise InputError(f"wrap: {rule!r} matches no module of this {type(model).__name__}")
        chosen += found
    return chosen
