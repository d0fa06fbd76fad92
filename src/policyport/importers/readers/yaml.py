"""Reads the YAML that training scripts dump, Python tags included, without running any of them."""

from pathlib import Path
from typing import Any

import yaml

from policyport.contract.errors import InputError
from policyport.importers.readers import limits

# libyaml, where PyYAML was built with it.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    """A tagged value becomes the plain list, dict or text that it is written as."""

    def construct_tagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            value = self.construct_mapping(node, deep=True)
            return value.get("dictitems", value) if "python/object" in tag else value
        if isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            if tag.endswith("collections.OrderedDict"):
                return {key: value for pairs in items for key, value in pairs}
            return tuple(items) if tag.endswith("python/tuple") else items
        return tag.partition("python/name:")[2] or self.construct_scalar(node)


_Loader.add_multi_constructor("", _Loader.construct_tagged)


def read_yaml(path: Path) -> Any:
    """Plain values. `!!python/name:a.b` reads as "a.b", and a tuple or an OrderedDict as a tuple or a dict."""
    text = limits.read_limited(path, limits.MAX_YAML)
    with limits.reading(str(path), "YAML"):
        try:
            _check_size(text, str(path))
            return yaml.load(text, _Loader)
        except yaml.MarkedYAMLError as error:  # People edit these files, so the place matters.
            place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{path} is not YAML{place}: {error.problem}. Correct it there.") from error


def _check_size(text: bytes, label: str) -> None:
    """Count values as if each alias were written out, before anything recurses over them."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > limits.MAX_DEPTH:
            raise limits.over_limit(label, f"nests more than {limits.MAX_DEPTH} levels deep")
        if count > limits.MAX_YAML_VALUES:
            raise limits.over_limit(label, f"expands to more than {limits.MAX_YAML_VALUES:,} values")
