"""transformers' objects are typed too loosely to check, and these names say which one is meant."""

from typing import Any

Model = Any
Config = Any
Tokenizer = Any
