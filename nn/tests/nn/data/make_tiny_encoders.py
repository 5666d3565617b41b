#!/usr/bin/env python3
"""Write tiny-bert/ and tiny-resnet*/: random models, and what `transformers` computes from them.

Needs torch, transformers and pillow, and docs/scripts on PYTHONPATH. Nothing in the files comes
from tensorjack's Rust code.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from observe_torch import PROCESSOR_OUTPUT, Recorder, load
from PIL import Image
from safetensors.torch import save_file

HERE = Path(__file__).parent
PROMPT = "The cats sat"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "##s"]
BERT = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 8,
    "layer_norm_eps": 0.01,
}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 2]}
CLASSIFIER = {"architectures": ["ResNetForImageClassification"], "num_labels": 5}
RESNETS: dict[str, dict[str, Any]] = {
    "tiny-resnet": CLASSIFIER,
    "tiny-resnet-early": CLASSIFIER | {"downsample_in_bottleneck": True, "hidden_act": "gelu_new"},
    "tiny-resnet-basic": {"layer_type": "basic", "downsample_in_first_stage": True},
}
PROCESSOR = {
    "image_processor_type": "ConvNextImageProcessor",
    "size": 18,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


def write_model(folder: Path, config: dict[str, Any], kind: Any) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    weights = kind(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    for name, tensor in weights.items():
        if name.endswith(("running_var", "normalization.weight", "LayerNorm.weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.3)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_observations(folder: Path, prompt: str | None, image: Path | None) -> torch.nn.Module:
    model, model_input = load(str(folder), prompt, image)
    with Recorder(model) as recorder:
        recorder.record(PROCESSOR_OUTPUT, model_input)
        model(model_input)
    recorder.save(folder / "expected.safetensors")
    return model


def write_bert() -> None:
    folder = HERE / "tiny-bert"
    write_model(folder, BERT, transformers.BertModel)
    tokenizer: Any = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    model = write_observations(folder, PROMPT, None)
    ids = torch.tensor([[2, 5, 6, 3, 7, 3], [2, 6, 3, 0, 0, 0]])
    types = torch.tensor([[0, 0, 0, 0, 1, 1], [0, 1, 1, 0, 0, 0]])
    output = model(ids, attention_mask=ids != 0, token_type_ids=types)
    batch = {"ids": ids, "types": types, "mask": ids != 0, "pooled": output.pooler_output}
    save_file(batch | {"hidden": output.last_hidden_state}, folder / "padded.safetensors")


def write_resnets() -> None:
    image = HERE / "tiny-resnet" / "input.png"
    image.parent.mkdir(exist_ok=True)
    Image.fromarray(torch.randint(256, (23, 31, 3), dtype=torch.uint8).numpy()).save(image)
    for name, changes in RESNETS.items():
        kind = getattr(transformers, changes.get("architectures", ["ResNetModel"])[0])
        write_model(HERE / name, RESNET | changes, kind)
        (HERE / name / "preprocessor_config.json").write_text(json.dumps(PROCESSOR) + "\n")
        write_observations(HERE / name, None, image)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        write_bert()
        write_resnets()
