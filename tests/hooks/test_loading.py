"""`kit.load`: checkpoints, adapters, hub errors, hub kernels and provenance."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, LlamaModel, PreTrainedModel
from transformers.integrations import hub_kernels

import kit
from kit import provenance, store
from kit.hooks import Add
from tests import tiny
from tests.installs import NO_NETWORK
from tests.servers import serve
from tests.tiny import NAMES, PROMPTS, assert_close


@pytest.fixture
def checkpoint(tmp_path):
    tiny.build("llama").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_load_defaults_to_float32_and_returns_float32_results(checkpoint):
    assert kit.load(checkpoint, device="cpu").model.dtype == torch.float32
    bfloat16_lm = kit.load(checkpoint, dtype="bfloat16")
    edits = [Add("blocks.0.hook_resid_post", torch.ones(32), at=NAMES)]
    assert bfloat16_lm.model.dtype == torch.bfloat16
    assert_close(
        bfloat16_lm.score(PROMPTS, [" Paris"], edits=edits),
        kit.load(checkpoint).score(PROMPTS, [" Paris"], edits=edits),
        0.05,
    )


def test_load_accepts_adapter_directory_and_peft_model(checkpoint, tmp_path):
    base = kit.load(checkpoint)
    base_scores = base.score(PROMPTS, [" Paris"])
    adapted = get_peft_model(base.model, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted_scores = kit.load(adapted).score(PROMPTS, [" Paris"])
    assert_close(kit.load(tmp_path / "adapter").score(PROMPTS, [" Paris"]), adapted_scores)
    assert (adapted_scores - base_scores).abs().max() > 0.01


def test_load_rejects_unsupported_models_and_arguments(tmp_path):
    BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(ValueError, match="a bert model, not a causal"):
        kit.load(tmp_path / "bert")
    LlamaModel(tiny.build("llama").config).save_pretrained(tmp_path / "headless")
    with pytest.raises(ValueError, match="left random, such as lm_head"):
        kit.load(tmp_path / "headless")
    with pytest.raises(ValueError, match="needs tokenizer="):
        kit.load(tiny.build("gpt2"))
    with pytest.raises(ValueError, match="choose from float32"):
        kit.load("gpt2", dtype="half")


def test_model_is_recorded_in_every_run_that_calls_it(checkpoint):
    lm = kit.load(checkpoint, device="cpu")
    loaded = provenance.Provenance().export_inputs()["models"][str(checkpoint)]
    later_run = provenance.Provenance()
    assert ("models", str(checkpoint)) not in later_run.inputs
    lm.with_edits([]).score(PROMPTS, [" Paris"])
    assert later_run.inputs["models", str(checkpoint)] == loaded
    assert (loaded["dtype"], loaded["device"]) == ("float32", "cpu")


class FailingHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "/gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_load_reports_hub_errors_in_one_line(tmp_path):
    script = """
import huggingface_hub.constants, kit
for name in ["a/gated", "a/missing", "no/such/directory", "a/offline"]:
    huggingface_hub.constants.HF_HUB_OFFLINE = name == "a/offline"
    try:
        kit.load(name)
    except OSError as error:
        print(error)
"""
    with serve(FailingHubHandler) as address:
        environment = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        environment["HF_HUB_ETAG_TIMEOUT"] = "10"
        lines = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()
    for line, cause in zip(lines, ["is gated", "Unknown model", "Unknown model", "check the network"], strict=True):
        assert cause in line


@pytest.mark.real
def test_load_reads_cached_model_offline_without_retries():
    online = kit.load("gpt2").generate("Hello", 3)
    script = "import kit; print(kit.load('gpt2').generate('Hello', 3))"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | NO_NETWORK, capture_output=True, text=True)
    assert result.stdout.strip() == str(online)
    assert "Retrying" not in result.stderr


@pytest.fixture
def kernel_requests(monkeypatch):
    """Record requests for kernels from the hub, in place of sending them."""
    requests = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **options: requests.append(name))
    return requests


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"use_kernels": True}, True)])
def test_load_enables_hub_kernels_only_on_request(checkpoint, monkeypatch, options, expected):
    settings = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda self, enabled, *args: settings.append(enabled))
    kit.load(checkpoint, **options)
    assert settings == [expected]


def test_load_rejects_hub_kernel_requested_by_config(checkpoint, kernel_requests):
    store.update_json(checkpoint / "config.json", {"attn_implementation": "kernels-community/attention"})
    with pytest.raises((ValueError, ImportError), match=r"executable code from the hub|pip install.* kernels"):
        kit.load(checkpoint)
    assert kernel_requests == []


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_load_allows_hub_kernel_in_layer_only_on_request(checkpoint, kernel_requests, monkeypatch, method):
    original = getattr(LlamaModel, method)

    def request_kernel(self, *args, **kwargs):
        hub_kernels.get_kernel("kernels-community/layer")
        return original(self, *args, **kwargs)

    monkeypatch.setattr(LlamaModel, method, request_kernel)
    monkeypatch.setattr(PreTrainedModel, "is_quantized", True, raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda *args: None)
    with pytest.raises(ValueError, match="requests 'kernels-community/layer', which is executable code"):
        kit.load(checkpoint)
    assert kernel_requests == []
    kit.load(checkpoint, use_kernels=True)
    assert set(kernel_requests) == {"kernels-community/layer"}
