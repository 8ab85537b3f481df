"""Tokenizers for real chat templates, and a reply's way through the parser."""

import re
from pathlib import Path

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardwise.data.chat.reply_form import learn_reply_form
from shardwise.data.chat.template import Template
from shardwise.options.data import TemplateOptions
from shardwise.tasks.generation.calls import by_name
from shardwise.tasks.generation.reply import Expected, ReplyParser, place_after

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ENDS = ("<eos>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>")
ENDS += ("<｜end▁of▁sentence｜>", "</assistant>", "<|content_model_end_sampling|>")  # noqa: RUF001
_MARKS = r"""｜DSML｜|<[|｜][\w▁"]+[|｜]?>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"""  # noqa: RUF001


def tokenizer_for(template, marks="special", tokens=None, merges=()):
    """Each byte is a token. The template's marks are `special` tokens, `added` ones or, as `text`, none."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>")
    tokenizer.chat_template = template
    if marks != "text":
        tokenizer.add_tokens(tokens or sorted(set(re.findall(_MARKS, template))), special_tokens=marks == "special")
    return tokenizer


def trl_tokenizer(name, marks="special"):
    return tokenizer_for((TEMPLATES / f"{name}.jinja").read_text(), marks)


def form_of(tokenizer, ends=ENDS):
    return learn_reply_form(Template(tokenizer, TemplateOptions()), ends)


def expecting(tokenizer, form, prompt="", tools=(), continued=False):
    return Expected(tokenizer, form, place_after(form, prompt, continued), by_name(tools) or None)


def parsed(expected, ids, stop=(), every=1):
    """Returns the reasoning, the answer and the calls of a reply whose text is taken after `every` tokens."""
    parser, reasoning, answer = ReplyParser(expected, [], stop), "", ""
    for count, token in enumerate(ids, 1):
        parser.add(token)
        if count % every == 0:
            answer, reasoning = answer + parser.take(), reasoning + parser.take_reasoning()
    answer += parser.take(final=True)
    return reasoning + parser.take_reasoning(), answer, [(call["name"], call["arguments"]) for call in parser.calls]
