"""Map TransformerLens's site names to torch modules, and check each one against a recorded forward pass."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.hooks.capabilities import list_layer_values

# The names that decoder architectures give the modules of a block.
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "multi_head_attention")
_ATTENTION_PROJECTION_NAMES = ("o_proj", "out_proj", "c_proj", "dense")
_QKV_NAMES = {
    "q": ("q_proj", "query", "query_proj", "q_lin"),
    "k": ("k_proj", "key", "key_proj", "k_lin"),
    "v": ("v_proj", "value", "value_proj", "v_lin"),
}
_FUSED_QKV_NAMES = ("c_attn", "qkv_proj", "query_key_value", "Wqkv")
_MLP_NAMES = ("mlp", "ffn", "feed_forward", "block_sparse_moe")
_MLP_PROJECTION_NAMES = ("down_proj", "c_proj", "dense_4h_to_h", "fc2")
# By encoder type, the paths of the output projections of a block's attention and MLP.
_ENCODER_PROJECTION_PATHS = {"distilbert": ("attention.out_lin", "ffn.lin2")} | dict.fromkeys(
    ("bert", "roberta", "deberta", "deberta-v2"), ("attention.output.dense", "output.dense")
)
_MAX_PROBABILITY_SUM = 1.02  # above 1 by the rounding of bfloat16


class Columns(NamedTuple):
    """A part of a fused projection's output: the same range of each of `group_count` equal groups of columns."""

    group_count: int
    start: int
    stop: int

    def select(self, fused: Tensor) -> Tensor:
        """Return a view [..., groups, columns] of this part."""
        return fused.unflatten(-1, (self.group_count, -1))[..., self.start : self.stop]


class Site(NamedTuple):
    """A tensor that a hook can read or replace."""

    name: str
    module: nn.Module
    is_input: bool = False  # the module's first input, and not its output
    head_count: int = 0  # if set, the last dimension splits into [heads, d_head]
    is_module_path: bool = False  # such a module may never run
    columns: Columns | None = None  # if set, the site is only this part of the tensor
    is_pattern: bool = False  # the module's second output, which can only be read
    # If set, a skip connection carries the module's input past it, into the output of this one.
    skip_target: nn.Module | None = None


class ModuleCall(NamedTuple):
    """A module's first input and first two outputs. A tensor that is not one entry for each token is meta."""

    input: Tensor | None
    output: Tensor | None
    second_output: Tensor | None


type ModuleCalls = dict[nn.Module, list[ModuleCall]]


def is_classifier(architecture: str) -> bool:
    """Return whether the name of a transformers class is that of a sequence classifier."""
    return architecture.endswith("ForSequenceClassification")


class SiteRegistry:
    """Looks sites up by name.

    Args:
        model: The transformers model.
        hook_points: Those of a TransformerBridge around the model, if there is one.
        calls: The calls of the model's modules in one forward pass, in order of completion.
        length: The number of tokens in each row of that pass.

    Attributes:
        named: Every named site of the model that is what its name says, in execution order.
    """

    def __init__(
        self, model: PreTrainedModel, hook_points: Mapping[str, nn.Module], calls: ModuleCalls, length: int
    ) -> None:
        self.model, self.hook_points, self.config = model, hook_points, model.config.get_text_config()
        self.named: dict[str, Site] = {}
        self._is_classifier, self._length = is_classifier(type(model).__name__), length
        self._absence_reasons: dict[str, str] = {}  # by site name
        self._module_faults = {module: _find_fault(calls[module], length) for module in calls}
        self._tokenwise_modules: dict[str, list[nn.Module]] = {}  # by the name of the site that ends their block
        self._final_modules: dict[str, list[nn.Module]] = {}  # likewise
        if not (blocks := self._find_blocks(calls)) and self._is_classifier:
            return
        self._add_site(Site("hook_embed", model.get_input_embeddings()), calls)
        head_counts = itertools.cycle(list_layer_values(self.config, "num_attention_heads"))
        is_chained = len(blocks) == 1 or any(_feeds_block(*pair, calls) for pair in itertools.pairwise(blocks))
        for layer, block in enumerate(blocks):
            for name in () if is_chained else (f"blocks.{layer}.hook_resid_pre", f"blocks.{layer}.hook_resid_post"):
                self._absence_reasons[name] = "a block's output is not the next block's input"
            self._add_block_sites(f"blocks.{layer}.", block, next(head_counts) or 0, calls)
        self._add_site(Site("unembed.hook_in", model.get_output_embeddings(), is_input=True), calls)

    def __getitem__(self, name: str) -> Site:
        if name in self.named:
            return self.named[name]
        if self.model.config.is_encoder_decoder:
            raise ValueError(f"Unknown site {name!r}; an encoder-decoder has none, as it runs two token sequences.")
        if name in self._absence_reasons:
            reason = self._absence_reasons[name]
            raise ValueError(f"This model has no site {name!r}: {reason}. Choose another of `sites`, or a module path.")
        try:
            module = self.hook_points.get(name) or self.model.get_submodule(name or "?")
        except AttributeError:
            choices = [
                choice.replace("blocks.0.", f"blocks.<0-{self.config.num_hidden_layers - 1}>.")
                for choice in self.named
                if choice.startswith("blocks.0.") or not choice.startswith("blocks.")
            ]
            raise ValueError(f"Unknown site {name!r}; choose from {', '.join([*choices, 'a module path'])}.") from None
        if fault := self._module_faults.get(module):
            raise ValueError(f"{name} cannot be a site: {fault}. Choose another module.")
        return Site(name, module, is_module_path=True)

    def get_editable_site(self, name: str) -> Site:
        """Return the site of this name, unless it can only be read."""
        if (site := self[name]).is_pattern:
            raise ValueError(
                f"{name} can be read, but not edited or differentiated; use attn.hook_q or attn.hook_k to change "
                "where a head attends, or attn.hook_z to change its output."
            )
        return site

    def get_final_modules(self, read: Sequence[Site], edited: Sequence[Site]) -> list[nn.Module]:
        """Return the modules that only the tokens being read need: those after attention in the last block to run."""
        if any(site.is_module_path for site in (*read, *edited)):
            return []
        deepest = max((site.name for site in read), key=list(self.named).index)
        prefix = deepest.removesuffix("hook_resid_post")
        uses_inner_site = any(site.name.startswith(prefix) and "_resid_" not in site.name for site in (*read, *edited))
        return [] if uses_inner_site else self._final_modules.get(deepest, [])

    def get_last_modules(self, edited: Sequence[Site]) -> list[nn.Module]:
        """Return the modules after attention in the model's last block, unless an edit needs their other tokens."""
        prefix = f"blocks.{self.config.num_hidden_layers - 1}."
        later_names = {site.name for site in edited if site.is_module_path or site.name.startswith((prefix, "unembed"))}
        return (
            [] if later_names - {f"{prefix}hook_resid_pre"} else self._final_modules.get(f"{prefix}hook_resid_post", [])
        )

    def get_upstream_modules(self, edited: Sequence[Site]) -> list[nn.Module]:
        """Return the MLPs and attention projections of the blocks that end before all of these named sites."""
        order = {name: index for index, name in enumerate(self.named)}
        first_edited = min((order[site.name] for site in edited), default=len(order))
        upstream = (modules for name, modules in self._tokenwise_modules.items() if order[name] <= first_edited)
        return [module for modules in upstream for module in modules]

    def _find_blocks(self, calls: ModuleCalls) -> list[nn.Module]:
        if not self._is_classifier:
            modules = itertools.chain(self.model.get_decoder().modules(), self.model.modules())
        elif self.config.model_type in _ENCODER_PROJECTION_PATHS or hasattr(self.model, "score"):  # a decoder's head
            modules = self.model.base_model.modules()
        else:
            return []
        module_lists = (module for module in modules if isinstance(module, nn.ModuleList))
        stacks = (list(blocks) for blocks in module_lists if len(blocks) == self.config.num_hidden_layers)
        return next((blocks for blocks in stacks if blocks[0] in calls), [])  # an image encoder does not run

    def _add_block_sites(self, prefix: str, block: nn.Module, head_count: int, calls: ModuleCalls) -> None:
        attention, mlp = _find_module(block, *_ATTENTION_NAMES), _find_module(block, *_MLP_NAMES)
        attention_projection = _find_module(attention, *_ATTENTION_PROJECTION_NAMES)
        mlp_projection = _find_module(mlp, *_MLP_PROJECTION_NAMES) if mlp else _find_module(block, "fc2")
        pairs = itertools.product(
            [
                self.hook_points.get(f"{prefix}hook_attn_out"),
                *_list_outputs(block, attention, attention_projection, calls),
            ],
            [self.hook_points.get(f"{prefix}hook_mlp_out"), *_list_outputs(block, mlp, mlp_projection, calls)],
        )
        branches = next((pair for pair in pairs if _is_block_sum(block, pair, calls)), (None, None))
        if self._is_classifier and (paths := _ENCODER_PROJECTION_PATHS.get(self.config.model_type)):
            # These blocks normalise after each addition, so their branches have no sum to check.
            attention_projection, mlp_projection = branches = (
                block.get_submodule(paths[0]),
                block.get_submodule(paths[1]),
            )
        if None in branches:
            reason = "the block's output is not its input plus the outputs of one attention and one MLP module"
            self._absence_reasons |= dict.fromkeys((f"{prefix}hook_attn_out", f"{prefix}hook_mlp_out"), reason)
        if hasattr(mlp, "experts"):
            self._absence_reasons[f"{prefix}mlp.hook_post"] = "each expert has its own activations"
        d_head = getattr(attention, "v_head_dim", None) or getattr(attention, "head_dim", None)
        if d_head and getattr(attention_projection, "in_features", None) not in (None, head_count * d_head):
            self._absence_reasons[f"{prefix}attn.hook_z"] = f"its width is not {head_count} heads of {d_head}"

        def add_site(suffix: str, module: nn.Module | None, *, is_input: bool = False) -> None:
            if self.hook_points and not suffix.endswith("_out"):  # the branches have been chosen above
                module, is_input = self.hook_points.get(prefix + suffix), False
            if module is None:
                self._absence_reasons.setdefault(prefix + suffix, "no module was found that computes it")
            else:
                self._add_site(Site(prefix + suffix, module, is_input, head_count if "hook_z" in suffix else 0), calls)

        add_site("hook_resid_pre", block, is_input=True)
        self._add_qkv_sites(f"{prefix}attn.hook_", attention, attention_projection, head_count, calls)
        self._add_pattern_site(f"{prefix}attn.hook_pattern", attention, head_count, calls)
        add_site("attn.hook_z", attention_projection, is_input=True)
        add_site("hook_attn_out", branches[0])
        self._add_mid_site(prefix, block, branches, calls)
        add_site("mlp.hook_post", mlp_projection, is_input=True)
        add_site("hook_mlp_out", branches[1])
        add_site("hook_resid_post", block)

        if (name := f"{prefix}hook_resid_post") in self.named and not self.hook_points:
            attention = _find_module(attention, "attention") or attention  # GPT-Neo nests it
            children = attention.children() if attention else ()
            projections = [child for child in children if getattr(getattr(child, "weight", None), "ndim", 0) == 2]
            modules = [module for module in (*projections, mlp) if module and self._module_faults.get(module) == ""]
            self._tokenwise_modules[name] = modules
            if None not in branches:  # otherwise, more than the MLP may follow attention
                self._final_modules[name] = [module for module in modules if module in (attention_projection, mlp)]

    def _add_qkv_sites(
        self,
        prefix: str,
        attention: nn.Module | None,
        projection: nn.Module | None,
        head_count: int,
        calls: ModuleCalls,
    ) -> None:
        """Add the outputs of the query, key and value projections, before any normalisation or rotary embedding."""
        projection = self.hook_points.get(f"{prefix}z", projection)
        z = None if f"{prefix}z" in self._absence_reasons else _get_call(projection, calls).input
        d_head = 0 if z is None or not head_count else z.shape[2:].numel() // head_count
        modules = {
            letter: self.hook_points.get(prefix + letter) or _find_module(attention, *names)
            for letter, names in _QKV_NAMES.items()
        }
        outputs = {letter: _get_call(module, calls).output for letter, module in modules.items()}
        widths = {letter: output.shape[2:].numel() for letter, output in outputs.items() if output is not None}
        columns: dict[str, Columns] = {}
        if not widths and (
            columns := _split_qkv(fused := _find_module(attention, *_FUSED_QKV_NAMES), z, d_head, calls)
        ):
            modules = dict.fromkeys(columns, fused)
            widths = {letter: part.group_count * (part.stop - part.start) for letter, part in columns.items()}
        key_width = widths.get("k") if widths.get("k") == widths.get("v") else None
        for letter, module in modules.items():
            counts = [head_count] if letter == "q" else _list_divisors(head_count)  # query heads can share a key head
            width = widths.get("q") if letter == "q" else key_width
            if module and (count := next((count for count in counts if count * d_head == width), 0)):
                self._add_site(Site(prefix + letter, module, head_count=count, columns=columns.get(letter)), calls)
            else:
                self._absence_reasons[prefix + letter] = "no projection gives it as heads of the width of hook_z's"

    def _add_pattern_site(self, name: str, attention: nn.Module | None, head_count: int, calls: ModuleCalls) -> None:
        pattern = _get_call(attention, calls).second_output
        if attention is None or pattern is None or pattern.shape[1:] != (head_count, self._length, self._length):
            reason = "its attention module gives no weights [heads, queries, keys] under this attn_implementation"
            self._absence_reasons[name] = f"{reason}, though it may with attn_implementation='eager'"
        elif (pattern < 0).any() or (pattern.sum(-1) > _MAX_PROBABILITY_SUM).any():
            self._absence_reasons[name] = "its attention weights are not probabilities"
        else:
            self.named[name] = Site(name, attention, head_count=head_count, is_pattern=True)

    def _add_mid_site(
        self, prefix: str, block: nn.Module, branches: Sequence[nn.Module | None], calls: ModuleCalls
    ) -> None:
        name = f"{prefix}hook_resid_mid"
        if module := _find_mlp_entry(block, branches, calls):
            skip_target = self.hook_points.get(f"{prefix}hook_resid_post", block)
            self._add_site(Site(name, module, is_input=True, skip_target=skip_target), calls)
        else:
            self._absence_reasons[name] = "the block does not add attention to its input, and then an MLP of that sum"

    def _add_site(self, site: Site, calls: ModuleCalls) -> None:
        """Add a site to `named`, or record why it is not what its name says."""
        module_calls = calls.get(site.module, [])
        reason = self._absence_reasons.get(site.name) or _find_fault(module_calls, self._length, is_input=site.is_input)
        if not reason:
            tensor = module_calls[0].input if site.is_input else module_calls[0].output
            shape = torch.Size() if tensor is None else tensor.shape
            is_block_boundary = site.name.endswith(("resid_pre", "resid_post"))
            if not shape or (is_block_boundary and shape[1:] != (self._length, self.config.hidden_size)):
                reason = f"its module gives shape {list(shape)}, which is not one vector for each token"
            elif "hook_z" in site.name and (not site.head_count or shape[2:].numel() % site.head_count):
                reason = f"its module gives shape {list(shape)}, which does not split into {site.head_count} heads"
        if reason:
            self._absence_reasons[site.name] = reason
        else:
            self.named[site.name] = site


def _find_fault(calls: Sequence[ModuleCall], length: int, *, is_input: bool = False) -> str:
    """Return why a module with these calls on `length` tokens has no single activation for each token, if so."""
    if len(calls) != 1:
        return f"its module runs {len(calls)} times in one forward pass"
    tensor = calls[0].input if is_input else calls[0].output
    if tensor is not None and tensor.ndim > 2 and tensor.shape[1] != length:
        return f"for {length} tokens it has shape {list(tensor.shape)}, which is not [batch, position, ...]"
    return ""


def _feeds_block(block: nn.Module, next_block: nn.Module, calls: ModuleCalls) -> bool:
    """Return whether an output of `block` is an input of `next_block`. A stream of unknown values counts as one."""
    pairs = itertools.product(calls.get(block, []), calls.get(next_block, []))
    return any(
        output.is_meta or _is_equal(next_input, output)
        for (_, output, _), (next_input, _, _) in pairs
        if output is not None and next_input is not None and output.is_meta == next_input.is_meta
    )


def _list_outputs(
    block: nn.Module, branch: nn.Module | None, projection: nn.Module | None, calls: ModuleCalls
) -> list[nn.Module | None]:
    """Return the modules that may give what a branch adds.

    That is the branch itself; its last projection, if the branch adds the residual; or a normalisation after it.
    """
    children = set(block.children())
    later_modules = itertools.dropwhile(lambda module: module is not branch, calls)
    return [branch, projection, next((module for module in later_modules if module in children - {branch}), None)]


def _is_block_sum(block: nn.Module, branches: Sequence[nn.Module | None], calls: ModuleCalls) -> bool:
    """Return whether the block's input and these modules' outputs add up to its output, to within rounding."""
    recorded = [calls[module][0] for module in (block, *branches) if module in calls]
    tensors = [call.input for call in recorded[:1]] + [call.output for call in recorded]
    values = [tensor for tensor in tensors if tensor is not None and not tensor.is_meta]
    if len(values) != 4 or len({value.numel() for value in values}) > 1:
        return False
    precision = max((torch.finfo(value.dtype) for value in values), key=lambda info: info.eps)
    stacked = torch.stack([value.flatten().to(values[0].device) for value in values]).cpu().double()
    stream, total, attention, mlp = stacked
    tolerance = 2 * precision.eps * (stacked.abs().sum(0) + precision.tiny)
    return not ((stream + attention + mlp - total).abs() > tolerance).any()  # an overflow is reported by the call


def _find_mlp_entry(block: nn.Module, branches: Sequence[nn.Module | None], calls: ModuleCalls) -> nn.Module | None:
    """Return the one module through which the MLP reads the block's input plus the attention branch, if any."""
    stream, attention_output = _get_call(block, calls).input, _get_call(branches[0], calls).output
    if stream is None or attention_output is None or not _is_block_sum(block, branches, calls):
        return None
    total = stream + attention_output.to(stream.device).view_as(stream)
    members = set(block.modules())
    later_modules = itertools.dropwhile(lambda module: module is not branches[0], filter(members.__contains__, calls))
    readers = [
        module
        for module in later_modules
        if _is_equal(_get_call(module, calls).input, total)
        and (module is branches[1] or branches[1] not in {*module.modules()})  # an outer module may hold the skip too
    ]
    return readers[-1] if readers and set(readers) <= set(readers[-1].modules()) else None


def _split_qkv(fused: nn.Module | None, z: Tensor | None, d_head: int, calls: ModuleCalls) -> dict[str, Columns]:
    """Return the columns of a fused projection by letter, or nothing if their layout is unknown.

    They are queries, keys and values in turn, either once or for each key head. The first token attends only to
    itself, so the right layout is the one whose values there equal the head outputs `z`.
    """
    output = _get_call(fused, calls).output
    if output is None or z is None or output.is_meta or not d_head:
        return {}
    head_outputs = z[0, 0].reshape(-1, d_head)
    query_width = head_outputs.numel()
    key_count, remainder = divmod(output.shape[-1] - query_width, 2 * d_head)
    for group_count in (1, key_count) if not remainder and key_count in _list_divisors(len(head_outputs)) else ():
        sizes = (query_width // group_count, *[key_count * d_head // group_count] * 2)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        columns = {letter: Columns(group_count, *pair) for letter, pair in zip("qkv", bounds, strict=True)}
        values = columns["v"].select(output[0, 0]).reshape(key_count, d_head)
        if _is_equal(values.repeat_interleave(len(head_outputs) // key_count, 0), head_outputs):
            return columns
    return {}


def _list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _get_call(module: nn.Module | None, calls: ModuleCalls) -> ModuleCall:
    """Return a module's only call, or one without tensors if it did not run exactly once."""
    module_calls = calls.get(module, []) if module else []
    return module_calls[0] if len(module_calls) == 1 else ModuleCall(None, None, None)


def _is_equal(actual: Tensor | None, expected: Tensor) -> bool:
    """Return whether `actual` has the values of `expected`. An overflow is left for the call to report."""
    if actual is None or actual.is_meta or actual.numel() != expected.numel():
        return False
    return torch.equal(actual.to(expected).nan_to_num().flatten(), expected.nan_to_num().flatten())


def _find_module(parent: nn.Module | None, *names: str) -> nn.Module | None:
    """Return the first descendant of `parent` that has one of these names."""
    descendants = () if parent is None else parent.named_modules()
    return next((module for path, module in descendants if path.rpartition(".")[2] in names), None)
