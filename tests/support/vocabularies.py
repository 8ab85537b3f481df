"""Tokenizer files in the form that publishers give them."""

import json

import sentencepiece
import transformers


def save_gemmas(folder):
    """A SentencePiece model, the tokenizer.json made from it, and a config as transformers 4 writes it."""
    folder.mkdir(exist_ok=True)
    lines = (f"Boat {number} came into the harbour {7 * number} minutes after the tide" for number in range(100))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            vocab_size=330,
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=False,
            pad_id=3,
            bos_piece="<bos>",
            eos_piece="<eos>",
            minloglevel=2,
            num_threads=1,
        )
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    added = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    special = tokenizer.special_tokens_map
    config = special | {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return transformers.AutoTokenizer.from_pretrained(folder)
