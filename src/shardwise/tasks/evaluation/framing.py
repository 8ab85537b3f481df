"""Gives a text that is scored the start, end and language tokens that the model expects around it."""

from collections.abc import Iterable, Sequence
from itertools import chain

from shardwise.compat import Tokenizer
from shardwise.data.tokenizing import added_around, as_source, encode_long
from shardwise.model.languages import has_language_codes, starting_from_target, translates
from shardwise.model.spec import ModelSpec
from shardwise.runtime.examples import IGNORED, Continuation, Example
from shardwise.tasks.evaluation.likelihood import continuation_example


class Framing:
    """It holds for the languages that the tokenizer has when it is made."""

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._tokenizer, self._encoder_decoder = tokenizer, bool(spec.config.is_encoder_decoder)
        self.frame = added_around(tokenizer)
        self._target_frame = added_around(tokenizer, target=self._encoder_decoder)
        self._lead: list[int] = []
        if self._encoder_decoder and (self._target_frame.before or has_language_codes(tokenizer)):
            start = starting_from_target(spec, tokenizer).generation_config.decoder_start_token_id
            start = spec.config.decoder_start_token_id if start is None else start
            self._lead = [start, *(token for token in self._target_frame.before if token != start)]
        self.added = len(self.frame.before) + (len(self.frame.after[1:]) if self._encoder_decoder else 0)
        """Counts a window's tokens besides its text. An encoder's first closing token takes the target's place."""
        self.scores_first = bool(self.frame.before) and not self._encoder_decoder
        """Says whether a window's first token of text has a start token before it, and so can be scored."""

    def text_ids(self, chunks: Iterable[str]) -> Iterable[int]:
        """Returns a long text's ids for `window` to take parts of. They end with the tokenizer's end token, if any."""
        pieces = encode_long(self._tokenizer, chunks, target=self._encoder_decoder)
        return chain(self.frame.inner(chain.from_iterable(pieces)), self.frame.after[:1])

    def window(self, context: Sequence[int], target: Sequence[int]) -> Example:
        if self._encoder_decoder:
            return self._continuing(self.frame.around(as_source(self._tokenizer, context)), target)
        if not (context := list(self.frame.inner(context))):  # the window may begin at a start token of the text's own
            target = list(self.frame.inner(target))
        return continuation_example([*self.frame.before, *context], target, encoder_decoder=False)

    def answer(self, source: Sequence[int], ids: Sequence[int]) -> Example:
        """Frames an encoder-decoder's answer. A translation is scored whole, and other text as a target's start."""
        if translates(self._tokenizer):
            return Example(source, self._target_frame.around(ids))
        return self._continuing(source, list(self._target_frame.inner(ids)))

    def _continuing(self, source: Sequence[int], target: Sequence[int]) -> Example:
        if not self._lead:
            return Example(source, target)
        return Continuation(source, [*[IGNORED] * (len(self._lead) - 1), *target], self._lead)
