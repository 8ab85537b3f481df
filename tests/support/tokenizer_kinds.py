"""A small tokenizer of each kind, with a tiny model of an architecture that uses it."""

import json
import string
import warnings

import sentencepiece
import torch
import transformers
from tokenizers import processors

from tests.support import models

SOURCE, TARGET = "the boats rose with the tide", "les bateaux montent avec la mer"
LANGUAGES = {
    "nllb": ("deu_Latn", "fra_Latn"),
    "m2m100": ("de", "fr"),
    "mbart": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "fr_XX"),
}
TRANSLATING = ["marian", *LANGUAGES]
CAUSAL = ["byte-bpe", "byte-bpe-start", "byte-fallback", "wordpiece"]
ENCODER_DECODER = ["unigram", "byt5", "bart", *TRANSLATING]
_LETTERS = ["▁", *string.ascii_lowercase, "th", "the", "▁the"]
_MERGES = [("t", "h"), ("th", "e"), ("▁", "the")]
_FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]
_ARCHITECTURES = {"unigram": "t5", "byt5": "t5", "nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart"}


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}


def _scored(pieces):
    return [(piece, -1.0) for piece in pieces]


def _trained(path, text):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text, *text.split(), " ".join(string.ascii_lowercase)] * 9),
            model_writer=file,
            vocab_size=60,
            hard_vocab_limit=False,
            minloglevel=2,
            num_threads=1,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [model.id_to_piece(index) for index in range(3, len(model))]


def _from_sentencepiece(kind, folder):
    source, target, vocabulary = (folder / name for name in ("from.model", "to.model", "pieces.json"))
    pieces = [*_FAIRSEQ, *_trained(source, SOURCE), *_trained(target, TARGET)]
    vocabulary.write_text(json.dumps(_numbered(pieces)))
    if kind == "marian":
        with warnings.catch_warnings(action="ignore"):
            return transformers.MarianTokenizer(str(source), str(target), str(vocabulary))
    return transformers.M2M100Tokenizer(str(vocabulary), str(source))


def _byte_level(start):
    tokenizer = models.byte_tokenizer()
    if start:
        tokenizer.add_special_tokens({"bos_token": "<bos>"})
        special = [("<bos>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=special)
    return tokenizer


def build(kind, folder):
    if kind in ("marian", "m2m100"):
        return _from_sentencepiece(kind, folder)
    if kind.startswith("byte-bpe"):
        return _byte_level(start=kind.endswith("start"))
    if kind == "byte-fallback":
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS]
        return transformers.LlamaTokenizer(vocab=_numbered(pieces), merges=_MERGES, add_bos_token=True)
    if kind == "wordpiece":
        letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), "the"]
        return transformers.BertTokenizer(vocab=_numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]))
    if kind == "unigram":
        return transformers.T5Tokenizer(vocab=_scored(["<pad>", "</s>", "<unk>", *_LETTERS]), extra_ids=0)
    if kind == "byt5":
        return transformers.ByT5Tokenizer(extra_ids=0)
    if kind == "bart":
        return transformers.BartTokenizer(vocab=_numbered([*_FAIRSEQ, "Ġ", *_LETTERS[1:]]), merges=_MERGES[:2])
    if kind == "nllb":
        return transformers.NllbTokenizer(vocab=_numbered([*_FAIRSEQ, *_LETTERS]), merges=_MERGES)
    chosen = transformers.MBartTokenizer if kind == "mbart" else transformers.MBart50Tokenizer
    return chosen(vocab=_scored([*_FAIRSEQ, *_LETTERS]))


def save(kind, folder):
    """As publishers do, it names no target language."""
    tokenizer = build(kind, folder)
    ids = [*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values()]
    end = tokenizer.sep_token_id if kind == "wordpiece" else tokenizer.eos_token_id
    settings = {"vocab_size": max(ids) + 9, "eos_token_id": end, "pad_token_id": tokenizer.pad_token_id}
    name = "gpt2" if kind in CAUSAL else _ARCHITECTURES.get(kind, kind)
    if name == "gpt2":
        settings |= {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": tokenizer.bos_token_id}
    elif name == "t5":
        settings |= {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        settings |= {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
        settings |= {"d_model": 16, "decoder_start_token_id": end, "forced_eos_token_id": None, "init_std": 0.4}
    config = transformers.AutoConfig.for_model(name, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        models.auto_class(config).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def languages(kind):
    return dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(kind, ()), strict=False))
