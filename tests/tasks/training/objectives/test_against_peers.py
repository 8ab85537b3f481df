"""Each objective takes the steps that TRL, or plain torch, takes on the same tokens."""

import datasets
import pytest
import torch
import trl

import shardwise
from tests.support import models, oracle
from tests.tasks.training.objectives import jobs

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.xdist_group("trl"),
    pytest.mark.shallow,
    pytest.mark.steps_only,
]
AS_OURS = {
    **{name: oracle.SGD[name] for name in ("learning_rate", "lr_scheduler_type", "max_steps")},
    **dict.fromkeys(("bf16", "gradient_checkpointing"), False),
    "optim": "sgd",
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def assert_as_trl(run, trainer, names):
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    for ours, line in zip(run.metrics, theirs, strict=False):
        for name, other in ({"loss": "loss", "grad_norm": "grad_norm"} | names).items():
            assert ours[name] == pytest.approx(float(line[other]), rel=1e-3, abs=1e-4), name
    assert len(theirs) == 2
    oracle.assert_same_weights(
        models.reference(run.output_dir / "model").state_dict(), trainer.model.state_dict(), 3e-5
    )


@pytest.mark.parametrize(("loss_type", "family"), [("sigmoid", "gpt2"), ("hinge", "llama"), ("ipo", "neox")])
def test_dpo(checkpoint, tmp_path, loss_type, family):
    folder = checkpoint(family)
    run = shardwise.train(**jobs.job("dpo", folder, tmp_path, loss_type=loss_type), output_dir=tmp_path / "run")
    config = trl.DPOConfig(tmp_path / "trl", beta=0.3, loss_type=loss_type, per_device_train_batch_size=3, **AS_OURS)
    trainer = trl.DPOTrainer(
        models.reference(folder),
        models.reference(folder),
        config,
        train_dataset=datasets.Dataset.from_list(jobs.PAIRS),
        processing_class=models.byte_tokenizer(),
    )
    assert_as_trl(run, trainer, {"reward_margin": "rewards/margins"})


@pytest.mark.parametrize("beta", [0, 0.2])
def test_grpo(checkpoint, tmp_path, beta):
    folder, sampled = checkpoint("llama"), {}

    def recording(prompts, completion_ids, modulus):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(prompt, []).append(ids)
        return reward(completion_ids, modulus)

    def replay(prompts, trainer):
        completions = [sampled[prompt].pop(0) for prompt in prompts]
        return {"prompt_ids": list(map(oracle.encode, prompts)), "completion_ids": completions, "logprobs": None}

    def reward(completion_ids, modulus, **_):
        """With a KL term, it leaves about a third of the completions unscored."""
        scores = zip(completion_ids, jobs.remainders(completion_ids, modulus), strict=True)
        return [None if beta and ids[0] % 3 == 0 else float(score) for ids, score in scores]

    settings = jobs.job("grpo", folder, tmp_path, reward_funcs=recording, beta=beta, eval_data=())
    run = shardwise.train(**settings, output_dir=tmp_path / "run")
    assert (run.metrics[0]["unscored"] > 0) == (beta > 0)
    own = {name: settings[name] for name in ("beta", "temperature", "num_generations", "max_completion_length")}
    config = trl.GRPOConfig(tmp_path / "trl", per_device_train_batch_size=9, **own, **AS_OURS)
    trainer = trl.GRPOTrainer(
        models.reference(folder),
        reward,
        config,
        datasets.Dataset.from_list(jobs.PROMPTS),
        processing_class=models.byte_tokenizer(),
        rollout_func=replay,
    )
    assert_as_trl(run, trainer, {"reward": "reward", "completion_length": "completions/mean_length"})


@pytest.mark.parametrize(("family", "spare_rows"), [("gpt2", 0), ("gemma4", -6), ("llama", 9)])
def test_distillation(checkpoint, tmp_path, monkeypatch, family, spare_rows):
    monkeypatch.setattr("shardwise.runtime.layers.loss.chunk_tokens", lambda *_, **__: 7)
    folder = checkpoint(family)
    teacher = models.build("neox", vocab_size=models.VOCABULARY + spare_rows).eval()
    settings = jobs.job("distill", folder, tmp_path, teacher_model=models.save(teacher, tmp_path / "other"), dropout=0)
    run, student = shardwise.train(**settings, output_dir=tmp_path / "run"), models.reference(folder)
    optimizer, shared = (
        torch.optim.SGD(student.parameters(), settings["learning_rate"]),
        models.VOCABULARY + min(spare_rows, 0),
    )
    for line in run.metrics[:2]:
        divergences = []
        for row in jobs.TEXTS:
            ids, start = torch.tensor([oracle.encode(row["prompt"] + row["completion"])]), len(row["prompt"]) - 1
            wanted = teacher(ids).logits[0, start:, :shared].log_softmax(-1).detach()
            found = student(ids).logits[0, start:].log_softmax(-1)[:, :shared]
            divergences.append((wanted.exp() * (wanted - found)).sum(1))
        (loss := torch.cat(divergences).mean()).backward()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
    oracle.assert_same_weights(models.reference(run.output_dir / "model").state_dict(), student.state_dict())
