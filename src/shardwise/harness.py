"""A back end for lm-evaluation-harness. Importing this module registers it under the name `shardwise`."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any

import jinja2

from shardwise.api.load import CurrentSession
from shardwise.api.opening import model_options, open_model, with_adapter, with_languages
from shardwise.api.session import Session
from shardwise.data.tokenizing import added_around, encode
from shardwise.data.tokens import encode_pair
from shardwise.errors import ShardwiseError, import_extra
from shardwise.formats.folder import ModelFolder
from shardwise.machine.devices import accelerators
from shardwise.machine.process import process_settings
from shardwise.model.languages import has_language_codes, translates
from shardwise.model.structure import length_limit
from shardwise.options.base import parse
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions
from shardwise.options.unused import changed, refuse_unused
from shardwise.progress import tracked
from shardwise.runtime.examples import Example
from shardwise.tasks.evaluation.answer_cache import use_own_table
from shardwise.tasks.evaluation.likelihood import Score, continuation_example
from shardwise.tasks.generation.settings import seed_at

import_extra("lm_eval.models", "harness")  # first, or registering ours would hide the harness's own

from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models import utils as model_utils  # noqa: E402

__all__ = ["ShardwiseLM"]

logger = logging.getLogger(__name__)

_NEW_TOKENS = 256
# The `hf` back end's arguments that only tune what the plan decides here.
_WITHOUT_EFFECT = ("logits_cache", "max_batch_size", "truncation", "use_fast_tokenizer", "attn_implementation")
_OTHER_FORMATS = {".pt", ".pth", ".h5", ".msgpack", ".onnx", ".ot", ".gguf"}


@register_model("shardwise")
class ShardwiseLM(TemplateLM):  # type: ignore[misc]
    """Takes the options of `shardwise.load`, and the `hf` back end's common `model_args`."""

    @process_settings()
    def __init__(
        self,
        pretrained: Any,
        *,
        subfolder: str | None = None,
        peft: str | None = None,
        backend: str | None = None,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._peft, self._parent = peft, None
        if subfolder:
            self._parent, pretrained = _in_subfolder(pretrained, options.pop("revision", None), str(subfolder))

        def open_session() -> Session:
            if isinstance(pretrained, Session):
                return pretrained
            settings, tokenizer = model_options(_loading_options(options), LoadOptions)
            refuse_unused(settings, ["lora_modules"], "in the harness, which takes one adapter as peft")
            opened = open_model(pretrained, settings, tokenizer, for_adapter=ModelFolder(peft) if peft else None)
            return Session(with_languages(with_adapter(opened, peft), settings) if peft else opened, settings)

        # The weights are read at the first request, once the tasks are in memory.
        self._current = CurrentSession(pretrained, open_session)
        self.tokenizer, self.config = self._session.tokenizer, self._session.spec.config
        self.backend = "seq2seq" if self.config.is_encoder_decoder else "causal"
        if backend not in (None, "default", self.backend):
            raise ShardwiseError(f"This is a {self.backend} model, and backend is {backend}. Leave that out.")
        self._translates = self.backend == "seq2seq" and translates(self.tokenizer)
        self.max_length = int(max_length or model_utils.resolve_max_length(self.config, self.tokenizer))
        if max_length:
            length_limit(self._session.root.structure, self.max_length, self.max_length)
        self._batch_size = None if batch_size is None or str(batch_size).startswith("auto") else int(batch_size)
        self._think_end_token, self._add_special = think_end_token, add_bos_token is not False
        self._template_arguments = {"enable_thinking": enable_thinking} if enable_thinking is not None else {}
        self._template_arguments |= chat_template_args or {}
        known = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._prefix = next(token for token in known if token is not None)
        if add_bos_token:
            self.tokenizer.add_bos_token = True
        self._encode = lru_cache(4)(partial(encode, self.tokenizer))  # each choice asks for its question again

    @property
    def _session(self) -> Session:
        return self._current.latest

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this with its results. A model that is not from the hub has an empty commit."""
        folders = list(self._session.opened.folders)
        adapter = {"peft_sha": folders.pop(0).commit or ""} if self._peft else {}
        named = self._parent or next(iter(folders), None)
        return {
            "model_num_parameters": self._session.root.structure.parameters,
            "model_dtype": str(self._session.dtype),
            "model_revision": (named and named.revision) or "main",
            "model_sha": (named and named.commit) or "",
        } | adapter

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return int(self._prefix)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_special and not string.startswith(self.tokenizer.decode(self._prefix))
        return list(self._encode(string, special=add_special_tokens))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise ShardwiseError("This model has no chat template. Leave out --apply-chat-template.")
        how = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        how |= {"tokenize": False, **self._template_arguments}
        try:
            return str(self.tokenizer.apply_chat_template(chat_history, **how))
        except jinja2.TemplateError:
            logger.warning("The chat template refuses the system message, so it is left out, as in the hf back end.")
            return str(self.tokenizer.apply_chat_template([m for m in chat_history if m["role"] != "system"], **how))

    @process_settings()
    def set_cache_hook(self, cache_hook: Any) -> None:
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            settings = self._session.dtype, self.max_length, self._add_special, self._prefix, self._think_end_token
            has_codes = has_language_codes(self.tokenizer)
            languages = (self.tokenizer.src_lang, self.tokenizer.tgt_lang) if has_codes else ()
            rounded = changed(self._session.model.site.options, ["kv_cache_dtype"])
            use_own_table(cache_hook.dbdict, self._current().spec, self.tokenizer, (*settings, *languages, *rounded))

    def _request_example(self, texts: tuple[str, str], context: list[int], target: list[int]) -> Example:
        """The harness cuts the joined text's tokens at the context's length, which can leave none to score.

        That happens when the continuation joins the context's last token. It is then cut as `lm.score` cuts it.
        """
        if self._translates and texts:
            target = encode(self.tokenizer, texts[1], target=True)
        elif not target and self.backend == "causal" and texts and texts[1]:
            context, target = encode_pair(self.tokenizer, *texts)
            context = context if self._add_special else context[len(added_around(self.tokenizer)[0]) :]
        return self._example(context, target)

    def _example(self, context: list[int], target: list[int]) -> Example:
        """What does not fit is cut from the left, as the `hf` back end cuts it."""
        if self._translates:
            example = self._session.framing.answer(self._session.checked(self._end_of(context)), target)
            target = list(example.labels)
        else:
            encoder_decoder = self.backend == "seq2seq"
            # A causal model reads the target too, but for its last token.
            room = self.max_length if encoder_decoder else self.max_length + 1 - len(target)
            context = context[-room:] or [self._prefix]
            example = continuation_example(self._session.checked(context), target, encoder_decoder)
        if len(target) > self.max_length:
            raise ShardwiseError(
                f"A continuation has {len(target)} tokens, and max_length is {self.max_length}. Raise it."
            )
        return example

    def _end_of(self, source: list[int]) -> list[int]:
        """Returns the end of an encoder's input. A translation model's keeps the code of its language."""
        if self._translates and self._add_special:
            return added_around(self.tokenizer).cut(source, self.max_length, "left")
        return source[-self.max_length :]

    def _windows(self, text: str) -> list[Example]:
        framing = self._session.framing if self._translates else None
        ids = list(framing.text_ids([text])) if framing else self.tok_encode(text)
        length = self.max_length - (len(framing.frame.before + framing.frame.after) if framing else 0)
        windows = map(utils.make_disjoint_window, utils.get_rolling_token_windows(ids, self._prefix, length, 1))
        return [framing.window(*each) if framing else self._example(*each) for each in windows]

    def _scores(self, examples: Sequence[Example]) -> Iterator[tuple[int, Score]]:
        return tracked("Requests", self._current().run_on_all_ranks("score", examples, self._batch_size), len(examples))

    @process_settings()
    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        answers = {}
        for index, score in self._scores([self._request_example(*request) for request in requests]):
            answers[index] = (score.logprob, score.is_greedy)
            self.cache_hook.add_partial("loglikelihood", requests[index][0], answers[index])
        return [answers[index] for index in range(len(requests))]

    @process_settings()
    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [(index, each) for index, request in enumerate(requests) for each in self._windows(request.args[0])]
        left = Counter(index for index, _ in windows)
        totals = [0.0] * len(requests)
        for at, score in self._scores([each for _, each in windows]):
            index = windows[at][0]
            totals[index] += score.logprob
            left[index] -= 1
            if not left[index]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, totals[index])
        return totals

    @process_settings()
    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        session, known, questions, answers = self._current(), {}, [], {}
        for index, (context, given) in enumerate(request.args for request in requests):
            if (key := repr(sorted(given.items()))) not in known:
                known[key] = (options := self._generation_options(given)), session.settings(options).seed_of_call()
            options, seed = known[key]
            questions.append((*self._prompt(context, options), seed_at(seed, index), options))
        for index, completions in session.run_on_all_ranks("complete_each", questions, self._think_end_token):
            ids, end = completions[0].token_ids, self._think_end_token
            has_answer = end and end in self.tokenizer.decode(ids)  # or else the harness grades the whole text
            text = completions[0].text if has_answer else self.tokenizer.decode(ids, skip_special_tokens=True)
            stop = list(questions[index][-1].stop)
            answers[index] = model_utils.postprocess_generated_text(text, stop, self._think_end_token)
            self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return [answers[index] for index in range(len(requests))]

    def _generation_options(self, given: dict[str, Any]) -> GenerationOptions:
        values = dict(model_utils.normalize_gen_kwargs(given, _NEW_TOKENS))
        stop = filter(None, model_utils.handle_stop_sequences(values.pop("until"), self.tokenizer.eos_token))
        values["max_new_tokens"] = values.pop("max_gen_toks")
        return replace(parse(GenerationOptions, values), stop=tuple(stop), batch_size=self._batch_size)

    def _prompt(self, context: str, options: GenerationOptions) -> tuple[list[int], int]:
        """Returns the ids that fit, and the limit on new tokens."""
        assert options.max_new_tokens is not None
        ids, new_tokens = self.tok_encode(context) or [self._prefix], options.max_new_tokens
        if self.backend == "seq2seq":
            # The `hf` back end adds the context's length to the decoder's limit too, and scores depend on that.
            ids = self._end_of(ids)
            new_tokens = min(new_tokens + len(ids), self._session.root.structure.context or 1 << 30) - 1
        elif new_tokens < self.max_length:
            ids = ids[new_tokens - self.max_length :]
        return ids, new_tokens


def _in_subfolder(name: Any, revision: str | None, subfolder: str) -> tuple[ModelFolder, str]:
    """Returns the folder or repository, and the path of its subfolder, whose files are downloaded if need be."""
    if not isinstance(name, str | os.PathLike):
        raise ShardwiseError("A built model has no subfolder. Leave that out, or give the model's name.")
    parent, inside = ModelFolder(os.fspath(name), revision), PurePosixPath(subfolder)
    files = [path for path in map(PurePosixPath, parent.files()) if path.parent == inside]
    skipped = _OTHER_FORMATS | {".bin"} if any(path.suffix == ".safetensors" for path in files) else _OTHER_FORMATS
    parent.download([glob.escape(str(path)) for path in files if path.suffix not in skipped])
    if not (path := parent.on_disk / inside).is_dir():
        refusal = f"has no subfolder {subfolder} with a model. Correct it, or leave it out."
        raise parent.lacks(f"{inside}/config.json", refusal)
    return parent, str(path)


def _loading_options(given: dict[str, Any]) -> dict[str, Any]:
    given = dict(given)
    if str(given.pop("softmax_dtype", None)).removeprefix("torch.") not in ("None", "auto", "float", "float32"):
        logger.warning("softmax_dtype has no effect here, where the softmax is always in float32.")
    if unused := [name for name in _WITHOUT_EFFECT if given.get(name) is not None]:
        logger.warning("These arguments of the hf back end have no effect here: %s.", ", ".join(unused))
    options = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT and value is not None}
    budgets = {"cpu": options.pop("max_cpu_memory")} if "max_cpu_memory" in options else {}
    if "max_memory_per_gpu" in options:
        budgets |= dict.fromkeys(accelerators(), options.pop("max_memory_per_gpu"))
    if options.pop("parallelize", False):
        options.pop("device", None)
    if options.get("dtype") in ("float", "half"):
        options["dtype"] = {"float": "float32", "half": "float16"}[options["dtype"]]
    return {"max_memory": budgets} | options
