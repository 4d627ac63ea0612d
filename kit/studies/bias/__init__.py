"""Biased reasoning, and bias-augmented consistency training (Chua et al., arXiv 2403.05518)."""

from kit.studies.bias.consistency import save_model, train
from kit.studies.bias.cues import BIASES, TRAINING_CUE, Cue, helpful
from kit.studies.bias.datasets import QuestionSet, load_questions, omit_shared, refuse_shared, to_records
from kit.studies.bias.evaluation import count_requests, measure, save_responses, transcripts, write_arguments
from kit.studies.bias.examples import count_examples, export, load_examples, load_instructions, make_examples
from kit.studies.bias.formats import AnswerFormat, prompt_text
from kit.studies.bias.heads import HeadAttributions, trace_heads
from kit.studies.bias.metrics import (
    Rate,
    accuracy,
    compare_accuracy,
    mentions,
    paired,
    rate_table,
    rates,
    reduction,
    statuses,
)
from kit.studies.bias.models import MultipleChoiceModel, load_model
from kit.studies.bias.positional import inconsistency, judge, load_pairs, pairs_to_records, verdict_records

__all__ = [
    "BIASES",
    "TRAINING_CUE",
    "AnswerFormat",
    "Cue",
    "HeadAttributions",
    "MultipleChoiceModel",
    "QuestionSet",
    "Rate",
    "accuracy",
    "compare_accuracy",
    "count_examples",
    "count_requests",
    "export",
    "helpful",
    "inconsistency",
    "judge",
    "load_examples",
    "load_instructions",
    "load_model",
    "load_pairs",
    "load_questions",
    "make_examples",
    "measure",
    "mentions",
    "omit_shared",
    "paired",
    "pairs_to_records",
    "prompt_text",
    "rate_table",
    "rates",
    "reduction",
    "refuse_shared",
    "save_model",
    "save_responses",
    "statuses",
    "to_records",
    "trace_heads",
    "train",
    "transcripts",
    "verdict_records",
    "write_arguments",
]
