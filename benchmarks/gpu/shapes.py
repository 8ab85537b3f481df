"""Checkpoints of real shapes with random weights. They have fewer blocks on a smaller card."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import packed
from tests.support.models import byte_tokenizer

_FULL_CARD, _GAMING_CARD = 75 << 30, 23 << 30
_SHAPES = {
    "llama": (
        transformers.LlamaConfig,
        32,
        {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192},
    ),
    "gptj": (transformers.GPTJConfig, 28, {}),
    "gptj-short": (transformers.GPTJConfig, 4, {}),
    "experts": (transformers.Qwen3MoeConfig, 12, {"head_dim": 128}),
    "qwen": (transformers.Qwen3MoeConfig, 48, {"head_dim": 128}),
    "gpt-oss-20b": (transformers.GptOssConfig, 24, {"num_local_experts": 32}),
    "gpt-oss-120b": (transformers.GptOssConfig, 6, {}),  # It has 36, which would take 60 GB and minutes.
    "pythia": (
        transformers.GPTNeoXConfig,
        24,
        {"hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 8192, "vocab_size": 50304},
    ),
}
_TINY = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
_TINY |= {"intermediate_size": 64, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_TINY |= {"vocab_size": 300}
_TINY_PACKED = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
_TINY_PACKED |= {"head_dim": 64, "rotary_dim": 64, "num_local_experts": 4}


@dataclass(frozen=True)
class Setting:
    scratch: Path
    device: str
    tiny: bool
    scale: float = 1
    """Of the blocks and of the budgets."""

    @classmethod
    def of(cls, scratch, device, tiny):
        scale = 1 if device == "cpu" else min(torch.cuda.get_device_properties(device).total_memory / _FULL_CARD, 1)
        return cls(scratch, device, tiny, scale)

    @property
    def dtype(self):
        if self.device == "cpu":
            return "float32"
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"

    def tokens(self, count):
        return max(count // 64, 3) if self.tiny else count

    def within(self, gibibytes):
        """The options that stream a model in this much of the card."""
        if self.device == "cpu":
            return {"device_map": {"": "disk"}}
        return {"max_memory": {self.device: f"{max(gibibytes * self.scale, 3):.1f}GiB"}}

    def config(self, name):
        """A name such as `qwen+Q4_K` is of a packed checkpoint. A gaming card has room for all of its blocks."""
        shape, _, packing = name.partition("+")
        kind, blocks, sizes = _SHAPES[shape]
        # The packed `experts` are compared with the same blocks in bfloat16.
        scale = min(self.scale * _FULL_CARD / _GAMING_CARD, 1) if packing and shape != "experts" else self.scale**1.5
        blocks = 1 + (name != "gptj-short") if self.tiny else max(int(blocks * scale), 2)
        sizes = sizes | (_TINY | (_TINY_PACKED if packing else {}) if self.tiny else {})
        sizes = {key: size for key, size in sizes.items() if "expert" not in key or shape != "llama"}
        return kind(**sizes, num_hidden_layers=blocks, bos_token_id=0, eos_token_id=1)

    def checkpoint(self, name):
        """Writes it once. Wide weights are drawn on the device, which is much faster than the host."""
        folder, packing = self.scratch / name, name.partition("+")[2]
        path = folder if packing in ("", "AWQ") else folder / "model.gguf"
        if (folder / "written").exists():
            return path
        folder.mkdir(exist_ok=True)
        if path != folder:
            packed.write_gguf(self.config(name), packing, path)
        elif packing:
            packed.write_awq(self.config(name), folder)
        else:
            with torch.device(self.device):
                model = transformers.AutoModelForCausalLM.from_config(self.config(name), dtype=torch.bfloat16)
            model.save_pretrained(folder)
        if path == folder:
            byte_tokenizer().save_pretrained(folder)
        (folder / "written").touch()
        return path
