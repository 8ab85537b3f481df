"""What decides an answer, in the harness and out of it."""

import shutil

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from sqlitedict import SqliteDict
from tokenizers import Tokenizer
from tokenizers.models import BPE

import shardwise
from shardwise.harness import ShardwiseLM
from shardwise.runtime.layers.loss import HeadTail, head_scores, logit_scores
from shardwise.tasks.generation.text import Transcript
from tests.support import models

pytestmark = pytest.mark.shallow

PAIR = ("The sky is", " blue")


def loglikelihood(lm, pair=PAIR):
    return lm.loglikelihood([Instance("loglikelihood", {}, pair, 0)])[0][0]


def cached(database, model, **options):
    lm = CachingLM(ShardwiseLM(model, device="cpu", **options), str(database))
    with lm.dbdict:
        return loglikelihood(lm)


def test_a_cache_serves_only_the_same_weights_and_settings(checkpoint, tmp_path, monkeypatch, caplog):
    database, other = tmp_path / "answers.db", models.reference(checkpoint("gpt2"))
    other.lm_head.weight.data[200, 7] += 5
    first = cached(database, checkpoint("gpt2"))
    assert cached(database, models.save(other, tmp_path / "other")) != first
    assert cached(database, checkpoint("gpt2"), max_length=6) != first
    monkeypatch.delattr(ShardwiseLM, "_scores")
    assert cached(database, shutil.copytree(checkpoint("gpt2"), tmp_path / "moved")) == first
    assert "do not say which model" not in caplog.text


def test_the_answers_of_an_unknown_model_are_not_used(checkpoint, tmp_path, caplog):
    with SqliteDict(tmp_path / "answers.db", autocommit=True) as older:
        older[hash_args("loglikelihood", PAIR)] = (-1.5, False)
    assert cached(tmp_path / "answers.db", checkpoint("gpt2")) == cached(tmp_path / "new.db", checkpoint("gpt2"))
    assert "1 answers that do not say which model" in caplog.text


def test_a_continuation_that_joins_the_last_token_is_scored_as_score_does(checkpoint):
    backend = Tokenizer(BPE({"<pad>": 0, "<end>": 1, "a": 2, "b": 3, "c": 4, "bc": 5}, [("b", "c")]))
    options = {"tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")}
    expected = shardwise.load(checkpoint("gpt2"), device="cpu", **options).score([("ab", "c")])[0].logprob
    found = loglikelihood(ShardwiseLM(checkpoint("gpt2"), device="cpu", **options), ("ab", "c"))
    assert found == pytest.approx(expected) and found < -1


@torch.no_grad()
def test_of_tied_logits_only_the_first_is_greedy_on_both_paths():
    head, hidden, labels = torch.nn.Linear(1, 3, bias=False), torch.ones(3, 1), torch.arange(3)
    head.weight.copy_(torch.tensor([[0.0], [2.0], [2.0]]))
    for _, _, greedy in (head_scores(head, hidden, labels, None, HeadTail()), logit_scores(head(hidden), labels)):
        assert greedy.tolist() == [False, True, False]


def test_a_stop_string_counts_only_in_the_new_text(checkpoint):
    lm = shardwise.load(checkpoint("gpt2"), device="cpu")
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    for beams in (1, 2):
        free = lm.generate("A#", num_beams=beams, **options)[0][0]
        stop = ["A#", f"#{free.text[0]}"]
        assert lm.generate("A#", num_beams=beams, stop=stop, **options)[0][0] == free
        assert "".join(lm.stream("A#", num_beams=beams, stop=stop, **options)) == free.text
    *prompt, second_byte = lm.tokenizer.encode("A#é")
    assert not Transcript(lm.tokenizer, prompt, ["A#"]).reaches_stop([second_byte])
