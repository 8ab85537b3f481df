"""What transformers keeps to itself about saving a tokenizer."""

from pathlib import Path

from shardwise.compat.aliases import Tokenizer


def save_chat_templates(tokenizer: Tokenizer, folder: Path) -> None:
    """As Jinja files, which transformers 4 and 5, vLLM and llama.cpp's converter all read."""
    tokenizer.save_chat_templates(folder, {}, None, save_jinja_files=True)
