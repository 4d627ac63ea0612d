"""Adapters that read and edit the residual stream with each of three libraries, as an expert would.

Each adapter takes batches of whole prompts, stops at the layer that it reads, and generates with a KV cache.
`generate` adds `offsets` [rows, prompt length, d_model] to the prompt's residual stream after each of `layers`.
"""

import functools
from contextlib import ExitStack, suppress

import torch
from transformers import AutoModelForCausalLM

from kit.studies import numeric
from tests.tiny import blocks


class StopForward(Exception):
    pass


def add_during_prefill(hidden_states, offsets):
    is_prefill = hidden_states.shape[1] > 1  # a decode step has one token
    return hidden_states + offsets if is_prefill else hidden_states


class TransformersAdapter:
    def __init__(self, model_name):
        self.model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

    def read_residual(self, ids, layer):
        outputs = []

        def record_output(module, args, output):
            outputs.append(output)
            raise StopForward

        with blocks(self.model)[layer - 1].register_forward_hook(record_output), suppress(StopForward):
            self.model(ids, use_cache=False)
        return outputs[0]

    def generate(self, ids, layers, offsets, **options):
        def add_offsets(module, args, output):
            return add_during_prefill(output, offsets)

        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(blocks(self.model)[layer - 1].register_forward_hook(add_offsets))
            return self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)


class TransformerLensAdapter:
    def __init__(self, model_name):
        from transformer_lens.model_bridge import TransformerBridge

        self.bridge = TransformerBridge.boot_transformers(model_name, device="cpu")

    def read_residual(self, ids, layer):
        site = numeric.site(layer)
        _, activations = self.bridge.run_with_cache(ids, names_filter=site, stop_at_layer=layer)
        return activations[site]

    def generate(self, ids, layers, offsets, **options):
        def add_offsets(hidden_states, hook):
            return add_during_prefill(hidden_states, offsets)

        with self.bridge.hooks(fwd_hooks=[(numeric.site(layer), add_offsets) for layer in layers]):
            return self.bridge.hf_generate(ids, return_type="tokens", attention_mask=torch.ones_like(ids), **options)


class NNsightAdapter:
    def __init__(self, model_name):
        from nnsight import TransformersModel

        self.model = TransformersModel(model_name, dispatch=True, dtype=torch.float32)
        self.blocks = self.model.transformer.h if model_name == "gpt2" else self.model.model.layers

    def read_residual(self, ids, layer):
        with self.model.trace(input_ids=ids, use_cache=False) as tracer:
            hidden_states = self.blocks[layer - 1].output.save()
            tracer.stop()
        return hidden_states

    def generate(self, ids, layers, offsets, **options):
        with self.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options) as tracer:
            for layer in layers:
                self.blocks[layer - 1].output[:] += offsets
            output_ids = tracer.result.save()
        return output_ids


ADAPTER_CLASSES = {
    "transformers hooks": TransformersAdapter,
    "TransformerLens": TransformerLensAdapter,
    "nnsight": NNsightAdapter,
}


@functools.lru_cache(maxsize=len(ADAPTER_CLASSES))
def load_adapter(library_name, model_name):
    return ADAPTER_CLASSES[library_name](model_name)


def create_library_peers(model_name, function, *args):
    """Return a peer factory for each library. Its peer calls `function(adapter, *args)` without gradients."""

    def load_peer(library_name):
        return functools.partial(torch.no_grad()(function), load_adapter(library_name, model_name), *args)

    return {library_name: functools.partial(load_peer, library_name) for library_name in ADAPTER_CLASSES}
