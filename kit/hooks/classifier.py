"""Classifiers whose logits are `weight @ h + bias`, with access to the representation h."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NoReturn, Protocol, TypeGuard

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from kit.hooks.backend import Backend
from kit.hooks.base import HookedModel
from kit.hooks.batching import Batch, bucket_by_length, build_padded_batch
from kit.hooks.capabilities import list_layer_values
from kit.hooks.edits import Edits
from kit.hooks.fingerprint import compute_fingerprint
from kit.hooks.language_model import LanguageModel
from kit.hooks.plan import Plan
from kit.hooks.runner import Runner, compute_finite_flags, use_inference_mode
from kit.hooks.sites import Site
from kit.hooks.tokens import EncodedPrompt, ModelInputs, Prompt, Texts, Tokenizer, encode_texts, list_texts
from kit.hooks.user_hooks import has_user_hooks
from kit.progress import create_progress_bar

_PROBE_TEXT = "A short trial."  # the input on which a model's final layer is checked
_PROBE_PADDING_LENGTH = 19
_CONTINUATIONS_ADVICE = "use kit.studies.contrastive.Continuations, which needs no linear layer"
_HEAD_ADVICE = "leave the final layer out of any quantisation, and merge any adapter on it"


class LinearClassifier(Protocol):
    """A model whose logits are `weight @ h + bias`. `Classifier` and `NextToken` implement it.

    Attributes:
        labels: The class names, in the order of the logits.
        tokenizer: The model's tokenizer.
    """

    labels: list[str]
    tokenizer: Tokenizer

    @property
    def weight(self) -> Tensor:
        """The final layer's weight [labels, d], as float32 on the CPU."""

    @property
    def bias(self) -> Tensor:
        """The final layer's bias [labels], as float32 on the CPU."""

    def represent(self, texts: Texts) -> Tensor:
        """Return h [n, d], the input of the final layer, for `texts`."""

    def logits(self, texts: Texts) -> Tensor:
        """Return the logits [n, labels] for `texts`."""


class Classifier(HookedModel):
    """A sequence classifier, as `kit.load` returns it.

    An input is a string, or a tuple of two strings for a pair.

    Args:
        backend: The transformers model with its tokenizer and sites.
        batch_tokens: The maximum number of tokens in one forward pass.

    Attributes:
        labels: The class names, in the order of the logits.
        head_name: The module path of the final linear layer.
        trained_here: Whether the weights have been trained since the checkpoint was loaded.
        n_layers: The number of blocks.
        n_heads: The number of attention heads in a block, or 0 if the model has no attention.
        d_model: The width of the residual stream.
    """

    context_length: int

    def __init__(self, backend: Backend, batch_tokens: int) -> None:
        super().__init__(backend, batch_tokens)
        config = self.model.config
        if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
            head_type = "multi-label" if config.problem_type == "multi_label_classification" else "regression"
            name = self.model.name_or_path or "The model"
            raise ValueError(f"{name} has a {head_type} head, so its outputs are not mutually exclusive classes.")
        self.labels: list[str] = [str(config.id2label[index]) for index in range(config.num_labels)]
        self.trained_here = False
        self.n_layers: int = getattr(backend.config, "num_hidden_layers", 0)
        self.n_heads: int = list_layer_values(backend.config, "num_attention_heads")[0] or 0
        self.d_model: int = getattr(backend.config, "hidden_size", 0)

        # RoBERTa's positions start after the padding index of its position embeddings.
        position_embeddings = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding_index = getattr(position_embeddings, "padding_idx", None)
        position_count = self.context_length or self.tokenizer.model_max_length
        self.context_length = int(position_count if padding_index is None else position_count - padding_index - 1)
        self.head_name = self._find_head()
        self._ignores_padding = self._is_padding_invariant()

    def __repr__(self) -> str:
        edits = f"; {len(self.edits)} standing edits" if self.edits else ""
        return f"Classifier({self.model.name_or_path or type(self.model).__name__}: {', '.join(self.labels)}{edits})"

    def __getattr__(self, name: str) -> NoReturn:
        hint = "; this needs a causal language model" if name in vars(LanguageModel) else ""
        raise AttributeError(f"A sequence classifier has no {name!r}{hint}.")

    @property
    def head(self) -> nn.Linear:
        """The final linear layer."""
        return self.model.get_submodule(self.head_name)

    @property
    def weight(self) -> Tensor:
        """The final layer's weight [labels, d], as float32 on the CPU."""
        return _read_parameters(self.head)[0]

    @property
    def bias(self) -> Tensor:
        """The final layer's bias [labels], as float32 on the CPU. It is zero if the layer has none."""
        return _read_parameters(self.head)[1]

    def fingerprint(self) -> str | None:
        """Return a cache key for h, as `HookedModel.fingerprint` does, that excludes the final layer's weights."""
        return None if self.edits else compute_fingerprint(self.model, self.tokenizer, self.head)

    def copy(self) -> "Classifier":
        """Return a copy without edits, which can be trained without changing this classifier."""
        return Classifier(self.backend.copy(), self.batch_tokens)

    def represent(self, texts: Texts, *, edits: Edits = ()) -> Tensor:
        """Return h, the input of the final linear layer. Equal inputs with equal edits are run once.

        Args:
            texts: Strings, or pairs of strings.
            edits: Edits for this call.

        Returns:
            A float32 tensor [n, d] on the CPU.
        """
        plan = self._create_plan(self._encode_inputs(texts), edits)
        representations = torch.empty(len(plan.prompts), self.head.in_features, dtype=torch.float32)
        with use_inference_mode(self.model), create_progress_bar("Encoding", len(plan.prompts)) as progress_bar:
            for batch in self._build_batches(plan, plan.compute_prefix_keys()):
                logits, layer_inputs = self._run_batch(plan, batch, [self.head])
                if not _reproduces_logits(self.head, layer_inputs[self.head], logits):
                    raise ValueError("The final linear layer does not reproduce the logits; try dtype='float32'.")
                batch_rows = [path[0] // batch.inputs["input_ids"].shape[1] for path in batch.slots.values()]
                representations[list(batch.slots)] = layer_inputs[self.head].float().cpu()[batch_rows]
                progress_bar.update(len(batch_rows))
        return representations

    def logits(self, texts: Texts, *, edits: Edits = ()) -> Tensor:
        """Return the logits [n, labels], as float32 on the CPU.

        Args:
            texts: Strings, or pairs of strings.
            edits: Edits for this call.
        """
        return self.represent(texts, edits=edits) @ self.weight.T + self.bias

    def encode_texts(self, texts: Texts) -> list[ModelInputs]:
        """Return the tokenizer's unpadded output for each input. An input past the context length is an error.

        Args:
            texts: Strings, or pairs of strings.
        """
        return [prompt.inputs for prompt in self._encode_inputs(texts)]

    def group_rows(self, rows: Sequence[ModelInputs]) -> Iterator[list[int]]:
        """Yield groups of indices into `rows` that can each go through one forward pass.

        The rows of a group have similar lengths, or equal ones if padding affects the model. As BART requires, they
        also have equally many EOS tokens.

        Args:
            rows: The result of `encode_texts`.
        """
        compatible, allows_padding = defaultdict(list), self._allows_padding()
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"])):
            ids = rows[index]["input_ids"]
            compatible[ids.count(self.tokenizer.eos_token_id), 0 if allows_padding else len(ids)].append(index)
        for indices in compatible.values():
            for bucket in bucket_by_length([rows[index]["input_ids"] for index in indices], self.batch_tokens):
                yield [indices[member] for member in bucket]

    def forward(self, rows: Sequence[ModelInputs], *, edits: Edits = ()) -> Tensor:
        """Return the logits [rows, labels] of one forward pass, with gradients, on the model's device.

        Args:
            rows: The entries of `encode_texts` in one group from `group_rows`.
            edits: Edits for this call.
        """
        if len(lengths := {len(row["input_ids"]) for row in rows}) > 1 and not self._allows_padding():
            raise ValueError(
                f"Padding affects this model or its hooks, and `rows` has lengths {lengths}; use `group_rows` first."
            )
        plan = self._create_plan([EncodedPrompt("", row["input_ids"], inputs=row) for row in rows], edits)
        return self._run_batch(plan, self._pad_batch(plan, [[row] for row in range(len(rows))]))[0]

    def _encode_inputs(self, inputs: Texts) -> list[EncodedPrompt]:
        return encode_texts(self.tokenizer, inputs, self.context_length)

    def _allows_padding(self) -> bool:
        return self._ignores_padding and not has_user_hooks(self.model.modules())

    def _get_pad_token_id(self) -> int:
        candidates = self.model.config.pad_token_id, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        return next((token_id for token_id in candidates if token_id is not None), 0)

    def _create_runner(self, plan: Plan) -> Runner:
        return Runner(self.model, plan, self._get_pad_token_id())

    def _build_batches(self, plan: Plan, prefix_keys: dict[int, list[int]]) -> Iterator[Batch]:
        duplicates = defaultdict(list)
        for row, keys in prefix_keys.items():
            duplicates[str([keys, plan.prompts[row].inputs])].append(row)
        groups = list(duplicates.values())
        for indices in self.group_rows([plan.prompts[group[0]].inputs for group in groups]):
            yield self._pad_batch(plan, [groups[index] for index in indices])

    def _pad_batch(self, plan: Plan, groups: list[list[int]]) -> Batch:
        """Return a right-padded batch with one row for each group of equal sequences."""
        layout = build_padded_batch(plan, [group[0] for group in groups])
        inputs = {}
        for name in plan.prompts[0].inputs:
            rows = [torch.tensor(plan.prompts[group[0]].inputs[name]) for group in groups]
            padding_value = self._get_pad_token_id() if name == "input_ids" else 0
            inputs[name] = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding_value)
        return Batch(inputs, layout.token_indices, {row: layout.slots[group[0]] for group in groups for row in group})

    def _run_batch(
        self, plan: Plan, batch: Batch, layers: Iterable[nn.Linear] = ()
    ) -> tuple[Tensor, dict[nn.Linear, Tensor]]:
        """Return the logits, and the input [rows, d] of each of `layers` at the token that is classified."""
        layer_inputs = {}
        is_token = batch.inputs["input_ids"] != self._get_pad_token_id()
        last_columns = torch.where(is_token, torch.arange(is_token.shape[1]), 0).argmax(1)

        def record_input(layer: nn.Linear, x: Tensor) -> Tensor:
            # A decoder's head receives every position, and the last one that is not padding is classified.
            layer_inputs[layer] = x[torch.arange(len(x)), last_columns] if x.ndim == 3 else x
            return x

        with closing(self._create_runner(plan)) as runner, runner:
            for layer in layers:
                runner.attach_hook(Site("head", layer, is_input=True), partial(record_input, layer), required=False)
            logits = runner.run_model(batch.inputs, batch.token_indices)
        is_finite = compute_finite_flags(logits).repeat_interleave(is_token.shape[1])
        runner.check_finite(batch, [is_finite], partial(self._run_batch, plan))
        return logits, layer_inputs

    def _find_head(self) -> str:
        """Return the path of the last linear layer whose output is the logits."""
        paths = {
            module: path
            for path, module in self.model.named_modules()
            if _is_plain_linear(module) and module.out_features == len(self.labels)
        }
        plan = self._create_plan(self._encode_inputs(_PROBE_TEXT), edits=())
        with use_inference_mode(self.model):
            logits, layer_inputs = self._run_batch(plan, self._pad_batch(plan, [[0]]), paths)
            heads = [layer for layer, inputs in layer_inputs.items() if _reproduces_logits(layer, inputs, logits)]
        if not heads:
            raise ValueError(f"No linear layer of {type(self.model).__name__} reproduces its logits; {_HEAD_ADVICE}.")
        return paths[heads[-1]]

    def _is_padding_invariant(self) -> bool:
        """Return whether h is the same for a short input alone as beside a longer one."""
        [short] = self.encode_texts(_PROBE_TEXT)
        padding_length = min(_PROBE_PADDING_LENGTH, self.context_length - len(short["input_ids"]))
        long = {name: values[:1] + values[1:2] * padding_length + values[1:] for name, values in short.items()}
        plan = self._create_plan([EncodedPrompt("", row["input_ids"], inputs=row) for row in (short, long)], edits=())
        with use_inference_mode(self.model):
            batches = self._pad_batch(plan, [[0]]), self._pad_batch(plan, [[0], [1]])
            alone, padded = (self._run_batch(plan, batch, [self.head])[1][self.head][0] for batch in batches)
        return _is_close(padded, alone, alone.dtype, magnitude=alone)


class NextToken:
    """A language model as a classifier between a few next tokens. Their unembedding rows are the weights.

    Args:
        lm: A language model whose logits are linear in its final activations.
        tokens: Two or more strings, each of which is one token after a word. They are the `labels`.
        prompt: A function that turns a text into the model's prompt, such as a chat. By default the text is the prompt.

    Attributes:
        weight: The unembedding of each token [labels, d], as float32 on the CPU.
        bias: The unembedding's bias for each token [labels], or zeros.

    Example:
        >>> capitals = kit.hooks.NextToken(lm, [" Paris", " Rome"])
        >>> capitals.logits(["The capital of France is", "The capital of Italy is"]).argmax(dim=1)
        tensor([0, 1])
    """

    def __init__(self, lm: LanguageModel, tokens: Sequence[str], prompt: Callable[[str], Prompt] = str) -> None:
        self.lm, self.labels, self.prompt = lm, list(tokens), prompt
        self.model, self.tokenizer = lm.model, lm.tokenizer
        token_ids = [self._encode_token(token) for token in tokens]
        if len(set(token_ids)) < max(len(token_ids), 2):
            raise ValueError(f"A contrast needs two or more different tokens, got tokens={self.labels}.")
        head = lm.model.get_output_embeddings()
        if not _is_plain_linear(head):
            raise ValueError(f"The unembedding is a {type(head)}, not a plain linear layer; {_HEAD_ADVICE}.")
        self.weight, self.bias = _read_parameters(head, token_ids)

        logits = self.logits([_PROBE_TEXT])
        logprobs = lm.score([prompt(_PROBE_TEXT)], [[[token_id] for token_id in token_ids]])
        if not _is_close(logits - logits[:, :1], logprobs - logprobs[:, :1], lm.model.dtype, magnitude=logits):
            name = lm.model.name_or_path or "The model"
            raise ValueError(
                f"{name} rescales or caps its logits, so they are not linear in h; {_CONTINUATIONS_ADVICE}."
            )

    def represent(self, texts: Texts) -> Tensor:
        """Return h [n, d], the input of the unembedding at each prompt's last token.

        Args:
            texts: Strings, each of which is passed through `prompt`.
        """
        prompts = [self.prompt(str(text)) for text in list_texts(texts, allow_pairs=False)]
        return self.lm.read(prompts, "unembed.hook_in")

    def logits(self, texts: Texts) -> Tensor:
        """Return the logits [n, labels] of the tokens.

        Args:
            texts: Strings, each of which is passed through `prompt`.
        """
        return self.represent(texts) @ self.weight.T + self.bias

    def _encode_token(self, token: str) -> int:
        """Return the id that `token` has after other text, which can differ from its id at the start of a text."""
        prefix, extended = self.lm.encode([_PROBE_TEXT, _PROBE_TEXT + token])
        is_extension = extended[: len(prefix)] == prefix
        ids = extended[len(prefix) :] if is_extension else self.tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise ValueError(
                f"{token!r} is {len(ids)} tokens, not one; check the leading space, or {_CONTINUATIONS_ADVICE}."
            )
        return ids[0]


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether a module is a linear layer whose weight is neither packed nor stored as integers."""
    return (
        isinstance(module, nn.Linear)
        and module.weight.is_floating_point()
        and module.weight.shape == (module.out_features, module.in_features)
    )


def _read_parameters(layer: nn.Linear, rows: list[int] | slice = slice(None)) -> tuple[Tensor, Tensor]:
    """Return some rows of a layer's weight and bias as float32 on the CPU, even if they are offloaded."""
    with align_module_device(layer):
        weight = layer.weight[rows].detach().float().cpu()
        return weight, torch.zeros(len(weight)) if layer.bias is None else layer.bias[rows].detach().float().cpu()


def _reproduces_logits(layer: nn.Linear, inputs: Tensor, logits: Tensor) -> bool:
    outputs = nn.functional.linear(inputs.float().cpu(), *_read_parameters(layer))
    return outputs.shape == logits.shape and _is_close(outputs, logits.cpu(), logits.dtype, magnitude=logits)


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, magnitude: Tensor) -> bool:
    """Return whether two tensors are equal up to rounding in `dtype`, at the scale of `magnitude`'s largest entry."""
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * max(float(magnitude.abs().max()), 1)
    return bool((actual - expected).abs().max() <= tolerance)
