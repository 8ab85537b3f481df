"""Reads a recipe's YAML, within bounds on its size and without YAML's surprises."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import ShardwiseError, first_line

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_DEEPEST = 20
# YAML 1.1 reads 010 as eight and 1:30 as ninety.
_NOT_DECIMAL = re.compile(r"[-+]?0[\d_]+|.*:.*")


class _Loader(yaml.SafeLoader):
    def number(self, node: yaml.ScalarNode) -> Any:
        if _NOT_DECIMAL.fullmatch(node.value):
            return node.value  # the option's own type then reads or refuses it
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # a run may be named by its date


def read_yaml(path: Path, option_name: Callable[[object], str]) -> dict[str, Any]:
    """Returns the file's options, under the names that `option_name` gives them."""
    try:
        with path.open("rb") as stream:
            text = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ShardwiseError(f"{path} cannot be read: {first_line(error)}.\nCheck the path and the file.") from error
    if len(text) > _MOST_BYTES:
        raise ShardwiseError(f"{path} is over 1 MiB, which is the limit for a recipe. Data goes after --data.")
    if text.count(b",") + text.count(b"- ") > _MOST_VALUES:  # parsing so many takes many seconds
        raise _too_many(path)
    try:
        tree = yaml.compose(text, _Loader)
        if not isinstance(tree, yaml.MappingNode):
            raise ShardwiseError(f"{path} is not a recipe. Write one `option: value` on each line.")
        _check(tree, path, option_name)
        return {option_name(key): value for key, value in _Loader("").construct_document(tree).items()}
    except RecursionError:
        raise _too_deep(path) from None
    except yaml.reader.ReaderError as error:
        raise ShardwiseError(f"{path} is not UTF-8 text ({first_line(error)}).\nSave it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ShardwiseError(f"{path} is not valid YAML. Correct it:\n{error}") from error


def _too_many(path: Path) -> ShardwiseError:
    return ShardwiseError(f"{path} has over {_MOST_VALUES:,} values, which is the limit. Data goes after --data.")


def _too_deep(path: Path) -> ShardwiseError:
    return ShardwiseError(f"{path} is nested too deeply to be a recipe. Write one `option: value` on each line.")


def _check(tree: yaml.MappingNode, path: Path, option_name: Callable[[object], str]) -> None:
    """Aliases are counted each time they are used, since a few lines of them can stand for billions of values."""
    waiting: list[tuple[yaml.Node, int]] = [(tree, 0)]
    count = 0
    while waiting:
        node, depth = waiting.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [part for pair in node.value for part in pair]
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            names = Counter(keys if depth else map(option_name, keys))
            if repeated := [name for name, times in names.items() if times > 1]:
                raise ShardwiseError(f"{path} sets {repeated[0]} twice. Remove one.")
        if depth > _DEEPEST:
            raise _too_deep(path)
        if (count := count + len(children)) > _MOST_VALUES:
            raise _too_many(path)
        waiting += [(child, depth + 1) for child in children]
