"""Reads the files of settings that options name, within bounds on their size and without YAML's surprises."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import ShardwiseError, explaining, first_line
from shardwise.sizes import MIB

_MOST_VALUES = 100_000
_DEEPEST = 20
_FORM = "Write one `option: value` on each line."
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


def _bytes_of(path: Path, most_mib: int = 1) -> bytes:
    with path.expanduser().open("rb") as stream:
        if len(text := stream.read(most_mib * MIB + 1)) > most_mib * MIB:
            raise OSError(f"it is over {most_mib} MiB, which is the limit")
    return text


@contextmanager
def json_file(path: Path, kind: str, remedy: str, most_mib: int = 1, pairs_hook: Any = None) -> Iterator[Any]:
    """Gives the file's value to a block, whose own ValueError is also reported as a fault of the file."""
    with explaining(f"The {kind} {path!s:.200} cannot be read", remedy, OSError, ValueError, RecursionError):
        yield json.loads(_bytes_of(path, most_mib), object_pairs_hook=pairs_hook)


def read_yaml(path: Path, option_name: Callable[[object], str]) -> dict[str, Any]:
    """Returns the file's options, under the names that `option_name` gives them."""
    try:
        text = _bytes_of(path)
        _check_count(text.count(b",") + text.count(b"- "), path)  # parsing too many takes many seconds
        tree = yaml.compose(text, _Loader)
        if not isinstance(tree, yaml.MappingNode):
            raise ShardwiseError(f"{path} is not a recipe. {_FORM}")
        _check_count(len(list(islice(_nodes(tree, path, option_name), _MOST_VALUES + 1))), path)
        return {option_name(key): value for key, value in _Loader("").construct_document(tree).items()}
    except OSError as error:
        raise ShardwiseError(f"{path} cannot be read: {first_line(error)}.\nCheck the path and the file.") from error
    except RecursionError:
        raise ShardwiseError(f"{path} is nested too deeply to be a recipe. {_FORM}") from None
    except yaml.reader.ReaderError as error:
        raise ShardwiseError(f"{path} is not UTF-8 text ({first_line(error)}).\nSave it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ShardwiseError(f"{path} is not valid YAML. Correct it:\n{error}") from error


def _check_count(values: int, path: Path) -> None:
    if values > _MOST_VALUES:
        raise ShardwiseError(f"{path} has over {_MOST_VALUES:,} values, which is the limit. Data goes after --data.")


def _nodes(node: yaml.Node, path: Path, name_of: Callable[[object], str], depth: int = 0) -> Iterator[yaml.Node]:
    """Yields an alias's values each time it is used, since a few lines of aliases can stand for billions."""
    if depth > _DEEPEST:
        raise RecursionError
    yield node
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        children = [part for pair in node.value for part in pair]
        names = Counter(name_of(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [name for name, times in names.items() if times > 1]:
            raise ShardwiseError(f"{path} sets {repeated[0]} twice. Remove one.")
    for child in children:
        yield from _nodes(child, path, str, depth + 1)
