import pytest

from shardwise import ShardwiseError
from shardwise.sizes import GIB, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 4 * GIB), ("20GB", 20 * 10**9), ("1.5 gib", 3 * GIB // 2), (77, 77)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["lots", "-1GiB", "", "4 GiBs"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ShardwiseError, match="not a size"):
        parse_size(text)
