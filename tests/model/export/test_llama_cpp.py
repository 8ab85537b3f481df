"""Fine-tuned models go through llama.cpp's converter, and llama.cpp then gives our greedy tokens."""

import pytest
import torch
import transformers

import shardwise
from shardwise.cli.main import run
from tests.support import llama_cpp, mixtures, oracle, vocabularies

pytestmark = [pytest.mark.slow, pytest.mark.hub, llama_cpp.needed]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [{"text": "The harbour of Quillmere opens when the green lamp is lit."}]
QUESTION = [{"role": "user", "content": "When does the harbour open?"}]
CHATS = [{"messages": [*QUESTION, {"role": "assistant", "content": "When the green lamp of Quillmere is lit."}]}]
PROMPTS = ["The harbour of", "In 1999, three boats"]
LORA = {"lora_rank": 8, "learning_rate": 2e-3, "max_steps": 3, "lr_scheduler_type": "constant"}


def greedy(model, prompts):
    found = shardwise.load(model, dtype="float32").generate(prompts, max_new_tokens=16, do_sample=False)
    return [completions[0].token_ids for completions in found]


def assert_llama_cpp_agrees(base, folder, prompts):
    """llama.cpp is given text and messages, so its tokenizer, template and end tokens are held to ours too."""
    ours = greedy(folder, prompts)
    assert ours != greedy(base, prompts[:1]) + ours[1:], "training changed nothing, so the base would pass"
    file = llama_cpp.convert(folder, folder.parent / "model.gguf")
    with llama_cpp.serving(file) as post:
        texts = [
            each if isinstance(each, str) else post("/apply-template", messages=each)["prompt"] for each in prompts
        ]
        settings = {"n_predict": 16, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        assert [post("/completion", prompt=text, **settings)["tokens"] for text in texts] == ours
    file.unlink()


def test_pythia_with_a_new_template_and_new_tokens(tmp_path):
    base = "EleutherAI/pythia-70m"
    shardwise.train(model=base, data=CHATS, output_dir=tmp_path / "run", **LORA)
    assert_llama_cpp_agrees(base, tmp_path / "run/model", [*PROMPTS, QUESTION])


def test_smollm2_exported_from_its_adapter_in_half_precision(tmp_path):
    shardwise.train(model=SMOL, data=CHATS, output_dir=tmp_path / "run", merge=False, **LORA)
    assert run(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--save-dtype", "bfloat16"]) == 0
    assert_llama_cpp_agrees(SMOL, tmp_path / "out", [QUESTION, *PROMPTS])


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_a_mixture_whose_experts_were_trained(kind, tmp_path):
    """The first stores its experts apart, and the second stacked under other names than transformers has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)  # the converter takes only tokenizers that it knows
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    own = {"norm_topk_prob": True, "head_dim": 8} if kind == "qwen3_moe" else {}
    model = mixtures.build(kind, **tokens, **own)
    # llama.cpp's server refuses to return half a character, so the tokens that hold one are made unlikely.
    halves = [
        at for at, text in enumerate(tokenizer.batch_decode([[at] for at in range(len(tokenizer))])) if "\ufffd" in text
    ]
    model.get_output_embeddings().weight.data[halves] = 0
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    shardwise.train(model=tmp_path / "base", data=TEXTS, output_dir=tmp_path / "run", **oracle.SGD)
    assert_llama_cpp_agrees(tmp_path / "base", tmp_path / "run/model", PROMPTS)


def test_the_published_granite_mixture(tmp_path):
    base = "ibm-granite/granite-3.1-1b-a400m-instruct"
    shardwise.train(model=base, data=TEXTS, output_dir=tmp_path / "run", save_dtype="bfloat16", **LORA)
    assert_llama_cpp_agrees(base, tmp_path / "run/model", PROMPTS)


def test_gemma_3_in_its_wrapper_with_a_sentencepiece_vocabulary(tmp_path):
    base = tmp_path / "base"
    tokenizer = vocabularies.save_gemmas(base)
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = size | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "query_pre_attn_scalar": 8}
    config = transformers.Gemma3Config(
        text_config=text | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=size | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(base)
    options = LORA | {"learning_rate": 0.05, "additional_special_tokens": ["<lamp>"]}
    shardwise.train(model=base, data=TEXTS, output_dir=tmp_path / "run", **options)
    assert_llama_cpp_agrees(base, tmp_path / "run/model", [PROMPTS[0], "The <lamp>"])
