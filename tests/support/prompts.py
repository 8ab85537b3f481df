"""Encodes a prompt as a session does, without a model."""

from shardwise.data import tokens
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.options.data import TemplateOptions


def encode_prompt(tokenizer, prompt):
    return tokens.encode_prompt(
        tokenizer, prompt, chat_format=lambda: ChatFormat(Template(tokenizer, TemplateOptions()))
    )
