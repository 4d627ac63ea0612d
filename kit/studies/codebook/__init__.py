"""Codebook features (Tamkin, Taufeeque and Goodman, 2023): make features discrete, read them, steer with them."""

from kit.studies.codebook import tokfsm
from kit.studies.codebook.codes import Code, format_codes, parse_codes, read_codes, write_codes
from kit.studies.codebook.corpus import Corpus, load_corpus, with_start
from kit.studies.codebook.fitting import attach, evaluate, finetune, fit, sites_at
from kit.studies.codebook.index import CodeIndex
from kit.studies.codebook.interventions import Intervention, append, ban, block, disable, fill, replace
from kit.studies.codebook.model import CodebookModel
from kit.studies.codebook.neurons import Neuron, best_neuron, compare_detectors, read_neurons
from kit.studies.codebook.patterns import find_matches
from kit.studies.codebook.pretrained import load, load_pretrained
from kit.studies.codebook.sampling import sample
from kit.studies.codebook.steering import choose_codes, estimate_effects, random_codes, rank_codes, rates, score_samples

__all__ = [
    "Code",
    "CodeIndex",
    "CodebookModel",
    "Corpus",
    "Intervention",
    "Neuron",
    "append",
    "attach",
    "ban",
    "best_neuron",
    "block",
    "choose_codes",
    "compare_detectors",
    "disable",
    "estimate_effects",
    "evaluate",
    "fill",
    "find_matches",
    "finetune",
    "fit",
    "format_codes",
    "load",
    "load_corpus",
    "load_pretrained",
    "parse_codes",
    "random_codes",
    "rank_codes",
    "rates",
    "read_codes",
    "read_neurons",
    "replace",
    "sample",
    "score_samples",
    "sites_at",
    "tokfsm",
    "with_start",
    "write_codes",
]
