"""Generation, resident beside transformers and CTranslate2, and streamed beside Accelerate."""

import operator
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import llama
from benchmarks.cold import drop_now, weight_files
from benchmarks.limits import decoding_work
from benchmarks.race import Race, tenfold


@dataclass(frozen=True)
class Job:
    model: str
    text: Path
    device: str
    dtype: str
    prompts: int
    length: int
    beams: int
    new_tokens: int = 64

    def ids(self, tokenizer):
        ids = tokenizer.encode(
            self.text.read_text()[1000:][: 8 * self.prompts * self.length], add_special_tokens=False, verbose=False
        )
        return [ids[at * self.length :][: self.length] for at in range(self.prompts)]

    @property
    def options(self):
        """Every contender makes the same number of tokens."""
        return {"num_beams": self.beams, "min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}

    @property
    def agree(self):
        """In half precision, rounding sends any two programs to different tokens sooner or later."""
        return operator.eq if self.dtype == "float32" else None

    def __str__(self):
        search = f"{self.beams} beams" if self.beams > 1 else "greedy"
        return f"{self.model}, {self.prompts} x {self.length} tokens in, {self.new_tokens} out, {search}"


def with_shardwise(job, search=(), **loading):
    import shardwise

    lm = shardwise.load(job.model, device=job.device, dtype=job.dtype, **loading)
    prompts = job.ids(lm.tokenizer)

    def work():
        forget(lm)
        return [found[0].token_ids for found in lm.generate(prompts, **job.options, **dict(search))]

    return work


def forget(lm):
    """A repeated prompt would be served from the lasting cache, which no peer has."""
    if cache := lm._session.model.context.cache:
        for prefix in list(cache.kept):
            cache.drop(prefix)


def with_transformers(job, adjust=None, **loading):
    import torch
    import transformers

    encoder_decoder = transformers.AutoConfig.from_pretrained(job.model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(job.model, dtype=job.dtype, **{"device_map": job.device} | loading)
    if adjust:
        model.apply(adjust)
    ids = torch.tensor(job.ids(transformers.AutoTokenizer.from_pretrained(job.model)), device=job.device)
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **job.options)[
        :, -job.new_tokens :
    ].tolist()


def converted_for_ctranslate2(job, scratch):
    folder = scratch / f"ctranslate2-{Path(job.model).name}"
    if not folder.exists():  # in another process, so that converting is not in the peak
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--quantization", "float32"]
        subprocess.run([*converter, "--model", job.model, "--output_dir", folder], check=True, capture_output=True)
    return folder


def with_ctranslate2(job, scratch):
    import ctranslate2
    import torch
    import transformers

    folder = converted_for_ctranslate2(job, scratch)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    prompts = [tokenizer.convert_ids_to_tokens(ids) for ids in job.ids(tokenizer)]
    loading = {"device": job.device.split(":")[0], "compute_type": "float32", "intra_threads": torch.get_num_threads()}
    if transformers.AutoConfig.from_pretrained(job.model).is_encoder_decoder:
        translator = ctranslate2.Translator(str(folder), **loading)
        lengths = {"min_decoding_length": job.new_tokens, "max_decoding_length": job.new_tokens}
        translate = partial(translator.translate_batch, prompts, beam_size=job.beams, **lengths)
        return lambda: [tokenizer.convert_tokens_to_ids(found.hypotheses[0]) for found in translate()]
    generator = ctranslate2.Generator(str(folder), **loading)
    options = {"min_length": job.new_tokens, "max_length": job.new_tokens, "include_prompt_in_result": False}
    return lambda: [
        found.sequences_ids[0] for found in generator.generate_batch(prompts, beam_size=job.beams, **options)
    ]


def with_bitsandbytes(job, adjust=None):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=job.dtype)
    return with_transformers(job, adjust, quantization_config=config)


def _keep_float32(module):
    module.support_avx512bf16_for_cpu = False


def resident(job, targets, scratch, peers):
    contenders = {"shardwise": partial(with_shardwise, job), "transformers": partial(with_transformers, job)}
    if "ctranslate2" in peers:
        contenders["CTranslate2"] = partial(with_ctranslate2, job, scratch)
    if "llama.cpp" in peers and llama.can_run(job):
        contenders["llama.cpp"] = partial(llama.contender, job, scratch)
    targets = dict(zip(("transformers", "CTranslate2"), targets, strict=True))
    return Race(str(job), contenders, targets, partial(decoding_work, job), job.agree)


def in_four_bits(job):
    contenders = {
        "shardwise": partial(with_shardwise, job, load_in_4bit=True),
        "bitsandbytes": partial(with_bitsandbytes, job),
    }
    rounds = job.device == "cpu" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    if rounds:  # there it multiplies in bfloat16, whatever it is asked for
        contenders["bitsandbytes, kept in float32"] = partial(with_bitsandbytes, job, _keep_float32)
    return Race(f"{job}, in NF4", contenders, {"bitsandbytes": 3}, agree=job.agree, rounding=("bitsandbytes",) * rounds)


def streamed(job, scratch, gpu_budget, *, cold=False, target=5):
    offload, budget, limits = scratch / "offload", {"cpu": "1GiB"}, {"cpu": "600MB"}
    if job.device != "cpu":  # the rest is in host memory
        budget, limits = (
            {job.device: gpu_budget},
            {int(job.device.partition(":")[2] or 0): gpu_budget, "cpu": "1000GiB"},
        )
    ours = partial(with_shardwise, job, max_memory=budget)
    theirs = partial(with_transformers, job, device_map="auto", max_memory=limits, offload_folder=offload)
    title = f"{job}, in {job.device}={budget[job.device]}" + (", starting out of the page cache" if cold else "")
    before = partial(drop_now, partial(weight_files, job.model, offload)) if cold else None
    return Race(title, {"shardwise": ours, "Accelerate": theirs}, {"Accelerate": target}, None, job.agree, before)


def races(options, scratch):
    job = partial(Job, text=options.data / "wikitext2_test.txt", device=options.device, dtype=options.dtype)
    causal = partial(job, options.model)
    large = partial(job, options.large_model, prompts=1, length=32, new_tokens=24)
    race = partial(resident, scratch=scratch, peers=options.peers if options.dtype == "float32" else ())
    stream = partial(streamed, scratch=scratch, gpu_budget=options.gpu_budget)
    small = causal(prompts=1, length=32, beams=1)
    batch = causal(prompts=8, length=64, beams=1)
    return {
        "decode-long-beams": race(causal(prompts=1, length=512, beams=4), (4, 2.4)),
        "decode-batch-beams": race(causal(prompts=4, length=128, beams=4), (3, 1.7)),
        "decode-batch-greedy": race(batch, (2, 2)),
        "decode-single": race(small, (1.5, 1)),
        "t5-beams": race(job("google-t5/t5-small", prompts=1, length=256, beams=4), (2.6, 1.8)),
        "stream-greedy": stream(large(beams=1)),
        "stream-beams": stream(large(beams=4)),
        "stream-cold": stream(large(beams=1), cold=True),
        "four-bits": in_four_bits(large(beams=1)),
        "growth-prompts": tenfold(with_shardwise, batch, replace(batch, prompts=80), "prompts"),
        "growth-tokens": tenfold(with_shardwise, small, replace(small, new_tokens=640), "new tokens"),
    }
