#!/usr/bin/env python3
"""Write families/: a random model of each family, and what `transformers` computes from it.

Each folder also has a second model, with only settings that GGUF can hold, as llama.cpp's
converter writes it. Needs torch, transformers and peft.
Nothing in the files comes from tensorjack.

usage: make_families.py LLAMA_CPP_SOURCE
"""

import copy
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
IDS = [(7 * i * i + 3 * i + 1) % 40 for i in range(24)]
SIZES: dict[str, Any] = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.01,
    "rope_theta": 500.0,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LONGROPE = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0], "type": "longrope"}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}

# For each family, the settings of both models, and those of the folder's alone.
FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "mistral": ({"head_dim": 16}, {"sliding_window": 5, "hidden_act": "gelu"}),
    "qwen2": (
        {"rope_scaling": YARN, "tie_word_embeddings": True},
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "qwen3": ({"head_dim": 16}, {"attention_bias": True}),
    "gemma2": (
        {
            "head_dim": 16,
            "sliding_window": 4,
            "query_pre_attn_scalar": 16,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 3.0,
            "rope_theta": 10_000.0,
        },
        {"query_pre_attn_scalar": 5, "rope_theta": 500.0},
    ),
    "gemma3_text": (
        {
            "head_dim": 16,
            "sliding_window": 4,
            "query_pre_attn_scalar": 16,
            "rope_local_base_freq": 30.0,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
        {"query_pre_attn_scalar": 5, "sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    ),
    "phi3": (
        {
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 16,
            "rope_scaling": LONGROPE,
        },
        {"sliding_window": 7},
    ),
    "gpt2": (
        {"max_position_embeddings": 128, "n_ctx": 128, "layer_norm_epsilon": 0.01},
        {"n_inner": 96, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    ),
    "mixtral": ({"num_local_experts": 3, "intermediate_size": 32}, {"sliding_window": 9}),
    "qwen3_moe": (
        {
            "num_experts": 4,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
        {"norm_topk_prob": False, "mlp_only_layers": [0]},
    ),
}
ADAPTED = {
    "mistral": ["embed_tokens", "lm_head"],
    "gemma2": ["embed_tokens", "lm_head"],
    "gpt2": ["c_attn", "c_proj"],
}
NOT_GPT2 = ("intermediate_size", "num_key_value_heads", "rms_norm_eps", "rope_theta")


def build(family: str, settings: dict[str, Any], folder: Path) -> Any:
    """Saves a model in bf16, and gives it in f32."""
    sizes = {key: it for key, it in SIZES.items() if family != "gpt2" or key not in NOT_GPT2}
    config = AutoConfig.for_model(family, **copy.deepcopy(sizes | settings))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.dim() == 1 and name.endswith("weight") and "gemma" not in family
            weight.copy_(0.25 * torch.randn_like(weight) + is_gain)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def convert(source: Path, model: Any, out: Path) -> None:
    conversion, gguf = (importlib.import_module(name) for name in ("conversion", "gguf"))
    converter = conversion.get_model_class(type(model).__name__)
    converter.set_vocab = lambda _: None
    # Gemma 3's converter counts the tokens.
    vocabulary = ", ".join(f'"{index}": {index}' for index in range(SIZES["vocab_size"]))
    tokenizer = f'{{"added_tokens": [], "model": {{"vocab": {{{vocabulary}}}}}}}'
    (source / "tokenizer.json").write_text(tokenizer)
    converter(source, gguf.LlamaFileType.MOSTLY_BF16, out, model_name="random").write()


@torch.no_grad()
def write(family: str, shared: dict[str, Any], own: dict[str, Any]) -> None:
    folder, ids = HERE / "families" / family, torch.tensor([IDS])
    model = build(family, shared | own, folder)
    with importlib.import_module("observe_torch").Recorder(model) as recorder:
        model(ids[:, :3])
    expected = {f"@{path}": value for path, value in recorder.values.items()}
    expected["logits"] = model(ids).logits
    greedy = ids[:, :12]
    for _ in range(12):
        greedy = torch.cat([greedy, model(greedy).logits[:, -1:].argmax(-1)], 1)
    expected["greedy"] = greedy.int()
    with tempfile.TemporaryDirectory() as source:
        second = build(family, shared, Path(source))
        convert(Path(source), second, folder / "model.gguf")
    expected["gguf_logits"] = second(ids).logits
    with torch.enable_grad():
        model(ids, labels=ids).loss.backward()
    expected["gradient"] = model.get_input_embeddings().weight.grad
    if family in ADAPTED:
        settings = LoraConfig(r=2, target_modules=ADAPTED[family], init_lora_weights=False)
        adapted = get_peft_model(model, settings).eval()
        # As after training with new tokens, the table is not the base model's.
        if family == "mistral":
            adapted.get_input_embeddings().weight[1] += 1
        adapted.peft_config["default"].base_model_name_or_path = family
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=family != "gpt2")
        (folder / "adapter/README.md").unlink()
        expected["adapted_logits"] = adapted(ids).logits
    save_file(expected, folder / "expected.safetensors")


def write_pickles() -> None:
    """The same few tensors in both of PyTorch's formats, and GPT-2, whose head is tied."""
    gpt2 = AutoModelForCausalLM.from_pretrained(HERE / "families/gpt2", dtype=torch.bfloat16)
    torch.save(gpt2.state_dict(), HERE / "gpt2.bin")
    table = torch.arange(24.0).view(2, 3, 4)
    weights = {
        "whole": table,
        "permuted": table.permute(2, 0, 1),
        "slice": table[1, 1:, ::2],
        "half": torch.nn.Parameter(torch.tensor([1.5, -2.0], dtype=torch.bfloat16)),
        "expanded": torch.zeros(1).expand(1 << 40),
        "count": torch.tensor(7),
        "short": torch.tensor([1], dtype=torch.int16),
    }
    torch.save({"epoch": 3, "lr": 0.1, "state_dict": weights}, HERE / "archive.pt")
    torch.save(weights, HERE / "legacy.bin", _use_new_zipfile_serialization=False)


def main() -> None:
    llama_cpp = Path(sys.argv[1])
    sys.path[:0] = map(str, [llama_cpp, llama_cpp / "gguf-py", HERE.parents[3] / "docs/scripts"])
    for family, (shared, own) in FAMILIES.items():
        torch.manual_seed(0)
        write(family, shared, own)
    write_pickles()


if __name__ == "__main__":
    main()
