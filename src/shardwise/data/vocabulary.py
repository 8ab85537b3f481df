"""Gives a tokenizer the template and special tokens that the options and the data call for."""

import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from shardwise.compat import Tokenizer
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.data.readers.containers import TextFile
from shardwise.data.tokenizing import added_around
from shardwise.errors import ShardwiseError
from shardwise.options.data import ReadingOptions

logger = logging.getLogger(__name__)

_OASST_TOKENS = ("<|prompter|>", "<|assistant|>", "<|system|>")
_OASST_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + ('prompter' if message.role == 'user' else message.role) + '|>' + message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def template_named(name: str, tokenizer: Tokenizer, encoding: str = "utf-8") -> str:
    """Returns the text of Open-Assistant's template, or of a Jinja file."""
    if name != "oasst":
        return "".join(TextFile(Path(name)).chunks(encoding))
    starts = added_around(tokenizer)[0] == [tokenizer.bos_token_id]
    return ("{{ bos_token }}" if starts else "") + _OASST_TEMPLATE


class Vocabulary:
    """The tokenizer is changed in place."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ReadingOptions,
        stop_ids: Sequence[int] = (),
        time: str | None = None,
        known: int | None = None,
    ) -> None:
        """`time` is a resumed run's `printed_time`. The model has rows for `known` tokens, or by default for all."""
        self.tokenizer, self._options, self._stop_ids = tokenizer, options, stop_ids
        self._now = datetime.fromisoformat(time) if time else datetime.now()
        self._known = known or len(tokenizer)
        self._chat: ChatFormat | None = None
        # BERT's tokenizers end a text with [SEP], and do not call it an end token.
        own_end = None if self.tokenizer.eos_token else self.tokenizer.sep_token
        named = {"eos_token": options.eos_token or own_end, "pad_token": options.pad_token}
        self.tokenizer.add_special_tokens({name: token for name, token in named.items() if token})
        self.tokenizer.add_tokens(list(options.additional_special_tokens), special_tokens=True)
        if self.tokenizer.eos_token is None:
            raise ShardwiseError("The tokenizer has no end token. Name one with --eos-token.")
        if options.chat_template != "auto":
            self._use_template(options.chat_template)

    def _use_template(self, name: str) -> None:
        if name == "oasst":
            self.tokenizer.add_tokens(list(_OASST_TOKENS), special_tokens=True)
        self.tokenizer.chat_template = template_named(name, self.tokenizer, self._options.encoding)

    def chat(self) -> ChatFormat:
        """A model with no template gets one at the first chat, so that data without chats adds no tokens."""
        if self._chat is None:
            if not self.tokenizer.chat_template:
                logger.info("The model has no chat template, so chats use Open-Assistant's.")
                self._use_template("oasst")
            stops = self.tokenizer.convert_ids_to_tokens([each for each in self._stop_ids if each < self._known])
            template = Template(self.tokenizer, self._options, self._now)
            self._chat = ChatFormat(template, list(filter(None, stops)))
        return self._chat

    @property
    def has_chats(self) -> bool:
        return self._chat is not None

    @property
    def printed_time(self) -> str | None:
        """Returns the date and time that the template printed, if any. A resumed run must print the same."""
        return self._now.isoformat() if self._chat and self._chat.template.prints_time else None

    @property
    def new_ids(self) -> range:
        return range(self._known, len(self.tokenizer))

    @property
    def reply_end_ids(self) -> list[int]:
        """Returns the tokens with which the template has ended a reply so far."""
        return list(self.tokenizer.convert_tokens_to_ids(sorted(self._chat.replies.end_tokens) if self._chat else []))
