"""What a user could write in place of kit, with plain transformers and torch hooks."""

import inspect
from contextlib import ExitStack, suppress

import torch
from torch.nn import functional as F
from transformers import StaticCache

from kit.studies.codebook.codes import parse_site_name
from tests.tiny import blocks


class StopForward(Exception):
    pass


def tokenize_prompts(lm, prompts):
    lm.tokenizer.pad_token = lm.tokenizer.pad_token or lm.tokenizer.eos_token
    return lm.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(lm.model.device)


def generate_eagerly(lm, prompts, token_count, **options):
    inputs = tokenize_prompts(lm, prompts)
    defaults = {"do_sample": False, "pad_token_id": lm.tokenizer.pad_token_id}
    output_ids = lm.model.generate(**inputs, max_new_tokens=token_count, **defaults | options)
    return lm.tokenizer.batch_decode(output_ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def generate_with_graph(lm, prompts, token_count):
    """Greedy decoding from a static cache, with one step of the plain model captured as a CUDA graph."""
    model, inputs = lm.model, tokenize_prompts(lm, prompts)
    prompt_length = inputs.input_ids.shape[1]
    capacity = prompt_length + token_count + -(prompt_length + token_count) % 16  # fused attention's alignment
    cache_keyword = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    cache = {cache_keyword: StaticCache(config=model.config, max_cache_len=capacity)}
    position_ids = (inputs.attention_mask.cumsum(1) - 1).clamp(min=0)
    token_ids = model(**inputs, position_ids=position_ids, logits_to_keep=1, **cache).logits.argmax(-1)
    first_columns = prompt_length - inputs.attention_mask.sum(1, keepdim=True)
    column_positions = torch.arange(capacity, device=model.device) - first_columns  # negative in the padding
    position_ids = position_ids[:, -1:] + 1
    generated = [token_ids.clone()]

    def run_step():
        visible = (column_positions >= 0) & (column_positions <= position_ids)
        mask = torch.where(visible, 0, torch.finfo(model.dtype).min).to(model.dtype)[:, None, None]
        token_ids.copy_(model(token_ids, position_ids=position_ids, attention_mask=mask, **cache).logits.argmax(-1))
        position_ids.add_(1)

    replay = run_step
    for step in range(1, token_count):
        if step == 2 and model.device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run_step()
            replay = graph.replay
        replay()
        generated.append(token_ids.clone())
    return lm.tokenizer.batch_decode(torch.cat(generated, dim=1), skip_special_tokens=True)


def split_by_length(prompts, batch_size):
    """Return row indices in batches of similar length."""
    return [batch.tolist() for batch in torch.tensor(list(map(len, prompts))).argsort().split(batch_size)]


@torch.no_grad()
def read_with_hooks(lm, prompts, layer, position, batch_size):
    """Return the residual stream after `layer`, at a `position` that counts from the end of each prompt."""
    activations = torch.empty(len(prompts), lm.d_model)

    def record_output(module, args, output):
        activations[rows] = output[:, position].cpu().float()
        raise StopForward

    with blocks(lm.model)[layer].register_forward_hook(record_output):
        for rows in split_by_length(prompts, batch_size):
            inputs = tokenize_prompts(lm, [prompts[row] for row in rows])
            with suppress(StopForward):
                lm.model(**inputs, position_ids=(inputs.attention_mask.cumsum(1) - 1).clamp(min=0), use_cache=False)
    return activations


def patch_with_hooks(lm, prompts, vectors, layers, positions, token_count, batch_size):
    """Generate with each row's vector added at a slice of `positions`, which counts from the end of its prompt."""
    texts = {}

    def add_vectors(module, args, output):
        if output.shape[1] > 1:
            output[:, positions] += batch_vectors

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(blocks(lm.model)[layer].register_forward_hook(add_vectors))
        for rows in split_by_length(prompts, batch_size):
            batch_vectors = vectors[rows, None].to(lm.model.device)
            texts |= zip(rows, generate_eagerly(lm, [prompts[row] for row in rows], token_count), strict=True)
    return [texts[row] for row in range(len(prompts))]


@torch.no_grad()
def steer_with_hooks(model, prompts, codes_by_row, token_count, **options):
    """Generate the whole table in one batch, with a hook for each codebook. The codes take the last slots."""
    lm, device = model.unquantised, model.model.device

    def create_hook(site, codebook):
        layer, _ = parse_site_name(site)
        codes, gain, bias = (weight.to(device) for weight in (codebook.codes, codebook.gain, codebook.bias))
        keys = F.normalize(codes, dim=-1)
        heads = torch.arange(lm.n_heads, device=device)[:, None, None, None]
        forced = torch.full((lm.n_heads, len(prompts), 1, codebook.k), -1)
        for row, row_codes in enumerate(codes_by_row):
            for code in (code for code in row_codes if code.layer == layer):
                slots = forced[code.head, row, 0]
                slots[int((slots < 0).sum()) - 1] = code.code
        forced = forced.to(device)

        def quantize_heads(module, args):
            z = args[0].unflatten(-1, (lm.n_heads, -1)).float()  # [rows, tokens, heads, d_head]
            normalized = F.layer_norm(z, z.shape[-1:]) * gain + bias
            scores = normalized.flatten(0, 1).transpose(0, 1) @ keys.mT  # [heads, rows × tokens, codes]
            ids = scores.topk(codebook.k).indices.unflatten(1, z.shape[:2])
            mixed = codes[heads, torch.where(forced < 0, ids, forced)].mean(3)
            return mixed.permute(1, 2, 0, 3).flatten(2).to(args[0].dtype)

        return quantize_heads

    with ExitStack() as stack:
        for site, codebook in model.codebooks.items():
            stack.enter_context(lm.backend.sites[site].module.register_forward_pre_hook(create_hook(site, codebook)))
        return generate_eagerly(lm, prompts, token_count, **options)


@torch.no_grad()
def score_letters(lm, chats, letters, batch_size):
    """Return the log-probability of each letter, from one pass for each prompt."""
    texts = lm.tokenizer.apply_chat_template(chats, tokenize=False, continue_final_message=True)
    letter_ids = lm.tokenizer.convert_tokens_to_ids(letters)
    scores = torch.empty(len(chats), len(letters))
    for rows in split_by_length(texts, batch_size):
        batch = lm.tokenizer([texts[row] for row in rows], padding=True, padding_side="right", return_tensors="pt")
        # In a causal model right padding needs no mask, so this gets the fastest attention kernel.
        states = lm.model.base_model(batch.input_ids.to(lm.model.device), use_cache=False).last_hidden_state
        logits = lm.model.get_output_embeddings()(states[range(len(rows)), batch.attention_mask.sum(1) - 1])
        scores[rows] = logits.float().log_softmax(-1)[:, letter_ids].cpu()
    return scores
