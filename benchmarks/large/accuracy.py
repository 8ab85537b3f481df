"""How far log-probabilities are from those of transformers on the dequantised weights, for us and for llama.cpp."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.large.running import apart
from benchmarks.large.table import show

_CONTEXT, _TEXTS, _DECODED = 128, 2, 24
_FIRST = _CONTEXT // 2 + 1  # llama-perplexity scores the tokens from here on.
_TARGET = "0.002"
_LAYOUTS = {"resident": "auto", "streamed": {"": "disk"}}


def _of_llama_cpp(setting, path):
    """Returns the texts as llama-perplexity tokenized them, and its log-probabilities of their second halves."""
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        saved = Path(folder, "logits")
        sizes = "--ctx-size", _CONTEXT, "--chunks", _TEXTS, "--batch-size", _CONTEXT
        setting.llama.run("llama-perplexity", "-m", path, "-f", setting.text, *sizes, "--save-all-logits", saved)
        content = saved.read_bytes()
    # After 20 bytes of header come the tokens. Each row then has a float32 scale and offset, and 16-bit codes.
    texts = np.frombuffer(content, np.int32, _TEXTS * _CONTEXT, 20).reshape(_TEXTS, _CONTEXT)
    targets = texts[:, _FIRST:].ravel()
    rows = np.frombuffer(content, np.uint16, offset=20 + texts.nbytes).reshape(len(targets), -1)
    (scales, offsets), codes = rows[:, :4].copy().view(np.float32).T, rows[np.arange(len(rows)), 4 + targets]
    # A code of 0 stands for anything below the offset, so those tokens are left out.
    return texts.tolist(), np.where(codes > 0, offsets + scales * codes, np.nan).reshape(_TEXTS, -1)


class _Ours:
    """Each method returns the sequences, and the log-probabilities of their last tokens."""

    def __init__(self, path, device_map):
        import shardwise

        self._model = shardwise.load(path, device="cpu", device_map=device_map, speculate="off")

    def scored(self, texts):
        """The pairs of one text share their prefixes, so the model reads each text once."""
        pairs = [(ids[:at], ids[at : at + 1]) for ids in texts for at in range(_FIRST, len(ids))]
        return texts, np.reshape([score.logprob for score in self._model.score(pairs)], (len(texts), -1))

    def decoded(self, texts):
        """Samples, as the likeliest token's log-probability moves less than others'."""
        prompts, lengths = [ids[:16] for ids in texts], {"min_new_tokens": _DECODED, "max_new_tokens": _DECODED}
        found = [best for best, *_ in self._model.generate(prompts, **lengths, temperature=1, seed=0, logprobs=True)]
        sequences = [prompt + each.token_ids for prompt, each in zip(prompts, found, strict=True)]
        return sequences, np.array([each.token_logprobs for each in found])


class _Reference:
    def __init__(self, path):
        import transformers

        transformers.logging.disable_progress_bar()
        auto = transformers.AutoModelForCausalLM
        self._model, self._known = auto.from_pretrained(path.parent, gguf_file=path.name, dtype="float32"), {}

    def difference(self, sequences, logprobs):
        expected = np.array([self._logprobs(tuple(ids))[-logprobs.shape[1] :] for ids in sequences])
        return float(np.nanmean(np.abs(logprobs - expected)))

    def _logprobs(self, ids):
        import torch

        if ids not in self._known:
            with torch.no_grad():
                logits = self._model(torch.tensor([ids])).logits[0, :-1]
            self._known[ids] = logits.log_softmax(-1)[range(len(logits)), ids[1:]].numpy()
        return self._known[ids]


def accuracy(kind, setting):
    path = setting.real("smol1.7b", kind)
    texts, theirs = _of_llama_cpp(setting, path)
    ways = {
        "one text whole": ("scored", texts[:1]),
        "a batch of texts": ("scored", texts),
        "decoded alone": ("decoded", texts[:1]),
        "decoded in a batch": ("decoded", [*texts, *(ids[_FIRST:] for ids in texts)]),
    }
    with apart(_Reference, path) as reference:
        peer = reference("difference", texts, theirs)
        for layout, device_map in _LAYOUTS.items():
            with apart(_Ours, path, device_map) as ours:
                for way, call in ways.items():
                    found = reference("difference", *ours(*call))
                    title = f"{path.stem}, {layout}, {way}: mean difference in log-probability"
                    show(title, f"{found:.5f}", f"{peer:.5f}", f"{found / peer:.3f}", f"Ours at most {_TARGET}")
