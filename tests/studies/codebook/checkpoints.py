"""Write tiny checkpoints with the authors' file layout and tensor names."""

import json

import numpy as np
import torch
from torch.nn import functional as F

from tests import tiny


def write_checkpoint(directory, family, settings, layers=(0, 2), code_count=25, **config_overrides):
    """Write a checkpoint, and return a reference model that quantises through plain torch hooks."""
    model, state = tiny.build(family, **config_overrides), {}
    hidden_size, head_count = model.config.hidden_size, model.config.num_attention_heads
    k = int(np.max(settings["k_codebook"]))
    with torch.no_grad():
        for weight in model.parameters():  # fine-tuned, so unlike the base
            weight += 0.05 * torch.randn_like(weight)

    def add_codebook(prefix, width):
        tensors = {
            "codebook.weight": torch.randn(code_count, width),
            "ln.weight": torch.rand(width) + 0.5,
            "ln.bias": torch.randn(width),
        }
        state.update({f"model.{prefix}.{name}": tensor for name, tensor in tensors.items()})
        codes, *norm = tensors.values()
        return lambda x: codes[(F.layer_norm(x, (width,), *norm) @ F.normalize(codes).T).topk(k).indices].mean(-2)

    state.update({f"model.{key}": tensor for key, tensor in model.state_dict().items()})
    for layer in layers:
        path = f"transformer.h.{layer}.attn.attention" if family == "gpt_neo" else f"gpt_neox.layers.{layer}.attention"
        heads = [
            add_codebook(f"{path}.codebook_layer.codebook.{head}", hidden_size // head_count)
            for head in range(head_count)
        ]
        model.get_submodule(path + (".out_proj" if family == "gpt_neo" else ".dense")).register_forward_pre_hook(
            lambda _, args, heads=heads: torch.cat(
                [quantize(x) for quantize, x in zip(heads, args[0].chunk(head_count, -1), strict=True)], -1
            )
        )
        state.update({f"model.{path}.{name}": torch.ones(1) for name in ("bias", "masked_bias", "rotary_emb.inv_freq")})
        if "mlp" in settings["codebook_at"]:
            path = f"gpt_neox.layers.{layer}.mlp"
            for key in [key for key in state if key.startswith(f"model.{path}.")]:
                state[key.replace(".mlp.", ".mlp.module_layer.")] = state.pop(key)
            quantize = add_codebook(f"{path}.codebook_layer", hidden_size)
            model.get_submodule(path).register_forward_hook(lambda _, args, output, quantize=quantize: quantize(output))
    if family == "gpt_neox" and "model.lm_head.weight" in state:
        state["model.embed_out.weight"] = state.pop("model.lm_head.weight")

    common_settings = {
        "model_type": "codebook",
        "similarity_metric": "inner_product",
        "loss": "aeloss",
        "kmeans_init": False,
    }
    architecture = "GPTNeoCodebookModel" if family == "gpt_neo" else "GPTNeoXCodebookModel"
    config = (
        common_settings | settings | {"architectures": [architecture], "layers_to_snap": layers, "num_codes": 10000}
    )
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "training_args.bin").write_text("never opened")
    torch.save(state, directory / "pytorch_model.bin")
    tiny.tokenizer().save_pretrained(directory)
    return model
