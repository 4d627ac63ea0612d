import pytest
import torch

from kit.studies import codebook
from kit.studies.codebook import Code, append, ban, block, disable, fill, replace
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

SITE = "blocks.1.attn.hook_z"
PROMPT = PROMPTS[:1]


def get_last_codes(model, head=2):
    return model.codes(PROMPT)[SITE][0, -1, head].tolist()


def build_codes(*ids, head=2, **fields):
    return [Code(code_id, 1, head, **fields) for code_id in ids]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_attach_quantizes_every_kind_of_site(family):
    lm = tiny.load(family)
    sites = [site for site in lm.sites if not site.endswith("hook_pattern")]
    for site in [*sites, next(name for name, _ in lm.model.named_modules() if name.endswith("1.mlp"))]:
        model = codebook.attach(lm, [site], n_codes=20, k=2)
        [original] = lm.read(PROMPT, site, at=slice(None), pool="none")
        [quantized] = model.read(PROMPT, site, at=slice(None), pool="none")
        assert_close(quantized, torch.cat([original[:1], model.codebooks[site](original[1:]).detach()]))


def test_replace_fills_the_weakest_slots_of_each_head_in_order(model):
    best, second, _ = get_last_codes(model)
    assert get_last_codes(model.intervene(replace(build_codes(7)))) == [best, second, 7]
    assert get_last_codes(model.intervene(replace(build_codes(7) + build_codes(9, head=0) + build_codes(8)))) == [
        best,
        8,
        7,
    ]
    assert get_last_codes(model.intervene(replace(build_codes(7)), replace(build_codes(7)))) == [best, 7, 7]
    assert get_last_codes(model.intervene(replace(build_codes(7, slot=0) + build_codes(8)))) == [7, second, 8]
    assert get_last_codes(model.intervene(replace(build_codes(7))), head=1) == get_last_codes(model, head=1)


def test_fill_append_block_and_disable_give_the_defined_vectors(model):
    codes, active_ids = model.codebooks[SITE].codes[2].detach(), get_last_codes(model)
    expected = [
        (fill(build_codes(6, 7)), codes[7]),
        (append(build_codes(6, 7)), codes[[*active_ids, 6, 7]].mean(0)),
        (block(build_codes(active_ids[1])), codes[active_ids[::2]].sum(0) / 3),
        (block(ranks=[0, 1], layer=1, head=2), codes[active_ids[2]] / 3),
        (disable(1, head=2), model.unquantised.read(PROMPT, SITE)[0, 2]),
    ]
    for intervention, vector in expected:
        actual = model.intervene(intervention).read(PROMPT, SITE)[0]
        assert_close(actual[2], vector)
        assert_close(actual[:2], model.read(PROMPT, SITE)[0, :2])
    assert_close(model.intervene(disable()).score(PROMPTS, ["!"]), model.unquantised.score(PROMPTS, ["!"]))


def test_ban_promotes_the_next_codes_and_combines_with_replace(model):
    ranked = get_last_codes(model.with_k(6))
    assert get_last_codes(model.intervene(ban(build_codes(ranked[1])))) == [ranked[0], *ranked[2:4]]
    assert get_last_codes(model.intervene(ban(build_codes(ranked[0]), top=2))) == ranked[3:6]
    assert get_last_codes(model.intervene(ban(top=1)).intervene(replace(build_codes(7)))) == [*ranked[1:3], 7]


def test_intervention_positions_are_absolute_from_at_or_pos(model):
    for intervention in (fill(build_codes(7), at=3), fill("Code: 7, Layer: 1, Head: 2, pos: 3")):
        changed = model.intervene(intervention).codes(PROMPT)[SITE] != model.codes(PROMPT)[SITE]
        assert changed.any(-1)[0].nonzero().tolist() == [[3, 2]]
    assert (model.codes(PROMPT)[SITE][0, 0] == -1).all()


def test_intervene_per_row_is_invariant_to_batching_and_the_kv_cache(model):
    codes = [Code(5, 1, head) for head in range(4)]
    rows = [
        None,
        fill(codes),
        [ban(top=1), append(codes, at=slice(-1, None))],
        fill(codes, at=NAMES[3]),
        block(ranks=[0]),
        None,
    ]
    batched = model.intervene(rows).generate(PROMPTS, 6)
    tiny.disable_kv_cache(model)
    assert batched == [
        model.intervene([row]).generate([prompt], 6)[0] for row, prompt in zip(rows, PROMPTS, strict=True)
    ]
    assert PROMPTS[1] == PROMPTS[5]
    assert batched[1] != batched[5]


@pytest.mark.parametrize(
    ("create_intervention", "message"),
    [
        (lambda: replace([Code(40, 1, 0)]), "Code must be from 0 to 39"),
        (lambda: replace([Code(-1, 1, 0)]), "Code must be from 0 to 39"),
        (lambda: replace([Code(1, 1, 4)]), "Head must be from 0 to 3"),
        (lambda: replace([Code(1, 1)]), "Head must be from 0 to 3"),
        (lambda: replace([Code(1, 0, 0)]), "the layers are 1, 2"),
        (lambda: replace(build_codes(1, 2, 3, 4)), "4 codes for head 2 .* has 3 slots"),
        (lambda: [[replace(build_codes(1, 2)), replace(build_codes(3, 4))]], "than its 3 slots"),
        (lambda: replace(build_codes(1, position=2), at=3), "not both"),
        (lambda: replace(build_codes(1), at=0), "Position 0 is left unquantised"),
        (lambda: ban(top=38), "fewer than 3 codes"),
        (lambda: block(ranks=[3]), "ranks must be from 0 to 2"),
        (lambda: [None, fill(build_codes(1))], "2 entries for 1 prompts"),
    ],
)
def test_intervene_rejects_invalid_interventions(model, create_intervention, message):
    with pytest.raises(ValueError, match=message):
        model.intervene(create_intervention()).generate(PROMPT, 1)
