"""Tiny random models of every family, with a byte-level tokenizer."""

import json
import random
import string

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from quadroute.pretrained.model.batches import Window
from quadroute.pretrained.model.families import FAMILIES

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_GROUPED = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_EXTRAS = {
    "granitemoe": {
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen2_moe": {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "mlp_only_layers": [1]},
    "qwen3_moe": {"moe_intermediate_size": 16, "norm_topk_prob": True},
    "deepseek_v3": {
        **_GROUPED,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "glm4_moe": {**_GROUPED, "moe_intermediate_size": 16, "head_dim": 8, "norm_topk_prob": False},
    "gpt_oss": {"head_dim": 8, "sliding_window": 8, "rope_parameters": {"rope_type": "default"}},
}


def tiny_model(model_type, **changes):
    """Three layers of width 32, with 8 experts of which a token uses 3."""
    settings = {
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "num_experts_per_tok": 3,
        "initializer_range": 0.15,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": 256,
    }
    if model_type in FAMILIES:
        settings[FAMILIES[model_type].count_key] = 8
    config = AutoConfig.for_model(model_type, **settings | _EXTRAS.get(model_type, {}) | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.05)
    return model


def tiny_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def prose(characters, seed=0):
    """Lines of made-up words."""
    chance = random.Random(seed)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 7))) for _ in range(300)]
    return "".join(" ".join(chance.choices(words, k=9)) + ".\n" for _ in range(characters // 50))


def conversations(count):
    lines = prose(100 * count).splitlines()
    return [
        [{"role": "user", "content": asked[:12]}, {"role": "assistant", "content": answer[:20]}]
        for asked, answer in zip(lines[::2], lines[1::2], strict=True)
    ]


def write_chat(path, count):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations(count)))
    return path


def random_windows(*lengths):
    return [
        Window(torch.randint(256, (length,)).tolist(), [False] + [True] * (length - 1), source)
        for source, length in enumerate(lengths)
    ]


@torch.no_grad()
def stock_logits(model, windows):
    """At the positions that predict a scored token, longest window first, as `Batches` lays them out."""
    return torch.cat(
        [
            model(torch.tensor([window.ids], device=model.device))
            .logits[0, :-1][torch.tensor(window.scored)[1:]]
            .float()
            for window in sorted(windows, key=lambda window: -len(window.ids))
        ]
    )


def load(folder, device="cpu"):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not problems["missing_keys"] and not problems["mismatched_keys"]
    return model.to(device)


def tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
