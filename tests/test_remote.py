"""Only servers that these tests start, on loopback, are ever contacted."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kit
from kit import hashing, provenance
from kit.cache import Journal
from kit.remote import RemoteModel, Reply
from tests.servers import build_completion, chat_server

KEY = "sk-made-up-for-this-test"
PROMPTS = [f"prompt {index}" for index in range(12)]


def get_prompt(body):
    return body["messages"][-1]["content"]


def test_generate_preserves_order_and_limits_concurrency():
    lock, in_flight, in_flight_counts = threading.Lock(), [], []

    def build_reply(body):
        with lock:
            in_flight.append(body)
            in_flight_counts.append(len(in_flight))
        time.sleep(0.07 if get_prompt(body) == "prompt 0" else 0.02)
        in_flight.pop()
        return get_prompt(body).upper()

    with chat_server(build_reply) as (url, requests):
        model = RemoteModel("m", url, concurrency=3, options={"temperature": None, "top_k": 5})
        assert model.generate(PROMPTS, 7) == [prompt.upper() for prompt in PROMPTS]
    assert len(requests) == 12
    assert 1 < max(in_flight_counts) <= 3
    assert {key: value for key, value in requests[0]["body"].items() if key != "messages"} == {
        "model": "m",
        "max_tokens": 7,
        "top_k": 5,
    }


@pytest.mark.parametrize("failure", [429, 500, "timeout"])
def test_generate_retries_transient_failure(failure):
    attempt_counts = Counter()

    def build_reply(body):
        attempt_counts[get_prompt(body)] += 1
        if attempt_counts[get_prompt(body)] > 1:
            return "fine"
        if failure == "timeout":
            time.sleep(1)
            return "late"
        return failure, {"error": {"message": "busy"}}

    with chat_server(build_reply) as (url, _):
        assert RemoteModel("m", url, timeout=0.5).generate(PROMPTS[:2]) == ["fine", "fine"]


def test_generate_stops_on_persistent_failure_and_resumes():
    failing_prompts = {"prompt 5"}

    def build_reply(body):
        return (500, {"error": {"message": "down"}}) if get_prompt(body) in failing_prompts else "ok"

    with chat_server(build_reply) as (url, requests):
        with pytest.raises(OSError, match=r"row 5.*down.*resume"):
            RemoteModel("m", url, concurrency=1, retries=1).generate(PROMPTS)
        assert [get_prompt(request["body"]) for request in requests] == [*PROMPTS[:6], "prompt 5"]
        failing_prompts.clear()
        requests.clear()
        assert RemoteModel("m", url).generate(PROMPTS) == ["ok"] * 12
        assert sorted(get_prompt(request["body"]) for request in requests) == sorted(PROMPTS[5:])


UNFINISHED_REPLIES = [
    *[(build_completion("So far (B", reason), repr(reason)) for reason in ("abort", "error", None, "tool_calls")],
    ({"error": {"message": "upstream overloaded"}}, "upstream overloaded"),
    ({**build_completion("(B)"), "error": "worker lost"}, "worker lost"),
    ({"choices": [{**build_completion("(B)")["choices"][0], "error": {"message": "reset"}}]}, "reset"),
    ({"choices": [{"finish_reason": "stop"}]}, "incomplete"),
]


@pytest.mark.parametrize(("failure", "cause"), UNFINISHED_REPLIES)
def test_unfinished_reply_is_retried_reported_and_not_journalled(failure, cause):
    pending = [failure]
    with chat_server(lambda body: pending.pop() if pending else "whole") as (url, _):
        assert RemoteModel("m", url).generate("a") == ["whole"]
        pending += [failure] * 2
        with pytest.raises(OSError, match=cause):
            RemoteModel("m", url, retries=0).generate("b", details=True)
        assert RemoteModel("m", url).generate("b", details=True) == [Reply("whole", "eos")]


@pytest.mark.parametrize(("reason", "expected"), [("eos_token", "eos"), ("STOP", "eos"), ("model_length", "length")])
def test_generate_accepts_finish_reasons_of_other_servers(reason, expected):
    with chat_server(lambda body: build_completion("text", reason)) as (url, _):
        assert RemoteModel("m", url).generate("a", details=True) == [Reply("text", expected)]


@pytest.mark.parametrize("status", [200, 400, 403, 413, 422, 500])
@pytest.mark.parametrize("rejected_count", [1, 9])
def test_rejected_prompts_do_not_block_others(status, rejected_count):
    rejected = PROMPTS[:rejected_count]
    failure = status, {"error": {"message": "over the context size" if status == 500 else "bad prompt"}}
    expected = [Reply("", "error") if prompt in rejected else Reply(prompt, "eos") for prompt in PROMPTS]
    with chat_server(lambda body: failure if get_prompt(body) in rejected else get_prompt(body)) as (url, requests):
        for _ in range(2):
            with pytest.warns(
                UserWarning, match=f"{rejected_count} of 12 .* row 0: .*{failure[1]['error']['message']}"
            ):
                assert RemoteModel("m", url, retries=0).generate(PROMPTS, details=True) == expected
        with pytest.raises(OSError, match="1 of 1 prompts unanswered"):
            RemoteModel("m", url, retries=0).generate(PROMPTS[0])
    assert Counter(get_prompt(request["body"]) for request in requests)[PROMPTS[-1]] == 1


@pytest.mark.parametrize("status", [200, 400, 401, 403, 404])
def test_failure_of_every_request_stops_early(status):
    with (
        chat_server(lambda body: (status, {"error": {"message": "no such setting"}})) as (url, requests),
        pytest.raises(OSError, match="needs a key" if status == 401 else "no such setting"),
    ):
        RemoteModel("m", url, concurrency=2, retries=0).generate(map(str, range(200)), details=True)
    assert len({get_prompt(request["body"]) for request in requests}) < 10


def test_rejected_system_prompt_stops_early():
    def build_reply(body):
        return (400, {"error": "no system role"}) if body["messages"][0]["role"] == "system" else "ok"

    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in PROMPTS]
    with chat_server(build_reply) as (url, _), pytest.raises(OSError, match="no system role"):
        RemoteModel("m", url).generate(chats, details=True)


@pytest.mark.parametrize("temperature", [0.7, None])
def test_sampling_through_options_gives_each_seed_a_sample_and_keeps_stored_reply(temperature):
    fields = {"max_tokens": 20} | ({"temperature": temperature} if temperature else {})
    with chat_server(lambda body: str(len(requests))) as (url, requests):
        model = RemoteModel("m", url, options={"temperature": temperature}, concurrency=1)
        key = hashing.compute_hash([url, "m", [{"role": "user", "content": "a"}], fields, None])
        model.journal.load_or_compute([key], lambda _, save: save(0, {"text": "paid", "finish_reason": "eos"}))
        assert model.generate(["a", "a"]) == ["paid", "1"]
        assert model.generate("a", seed=1) == ["2"]
        assert model.generate(["a"] * 3, seed=[0, 5, 5]) == ["paid", "3", "3"]


def test_array_of_seeds_equals_list_of_seeds():
    with chat_server(lambda body: str(len(requests))) as (url, requests):
        model = RemoteModel("m", url, concurrency=1)
        for seeds in (np.array([4, 4, 9]), [4, 4, 9]):
            assert model.generate(["a"] * 3, temperature=1, seed=seeds) == ["1", "1", "2"]
        with pytest.raises(ValueError, match="got 2 for 3 prompts"):
            model.generate(["a"] * 3, temperature=1, seed=np.arange(2))
        with pytest.raises(TypeError, match="got a DataFrame"):
            model.generate(pd.DataFrame({"prompt": ["a"]}))


def test_generate_overrides_sampling_defaults_of_server():
    defaults = {"top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    with chat_server(lambda body: json.dumps([body.get(*item) for item in defaults.items()])) as (url, _):
        model = RemoteModel("m", url)
        assert json.loads(model.generate("a")[0])[-1] == 1
        assert json.loads(model.generate("a", temperature=1)[0]) == [1, -1, 0, 1]
        model = RemoteModel("m", url, options={"top_k": 3, "min_p": None})
        assert json.loads(model.generate("a", temperature=1, top_p=0.5)[0]) == [0.5, 3, 0.05, 1]


@pytest.mark.parametrize(("message", "expected_top_p"), [("Unknown field {}", "1.0"), ("Invalid request", "None")])
def test_generate_drops_only_sampling_fields_that_server_rejects(message, expected_top_p):
    def build_reply(body):
        unknown = body.keys() & {"top_k", "min_p", "repetition_penalty"}
        return (422, {"detail": message.format(min(unknown))}) if unknown else str(body.get("top_p"))

    with chat_server(build_reply) as (url, requests):
        assert RemoteModel("m", url, concurrency=1).generate(PROMPTS, temperature=1) == [expected_top_p] * 12
    assert len(requests) <= 12 + 3


def test_openai_gets_custom_headers_and_no_extra_fields(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: blue")
    endpoint = RemoteModel("m", "https://api.openai.com/v1")._endpoint  # sends no request
    assert endpoint.get_neutral_fields(1.0) == {}
    assert endpoint._client.default_headers["X-Team"] == "blue"


def test_generate_reads_replies_that_another_client_has_journalled():
    with chat_server(get_prompt) as (url, requests):
        first, second = RemoteModel("m", url), RemoteModel("m", url)
        first.generate(PROMPTS[:8])
        assert second.generate(PROMPTS[4:]) == PROMPTS[4:]
        assert first.generate(PROMPTS) == PROMPTS
    assert len(requests) == 12


def test_unwritable_journal_raises_before_any_request(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "absent" / "journal")  # its directory is writable, but it is not
    with chat_server(lambda body: "ok") as (url, requests):
        for path in (tmp_path / "file" / "journal", tmp_path / "link"):
            with pytest.raises(OSError, match=tmp_path.name):
                RemoteModel("m", url, journal=path).generate(PROMPTS)
    assert not requests


@pytest.mark.parametrize("placeholder", ["whatever", "not needed", "10000000", "A"])
def test_placeholder_key_is_kept_in_answers(placeholder, monkeypatch):
    monkeypatch.setenv("MY_KEY", placeholder)
    with chat_server(lambda body: f"It is {placeholder}. Bearer {placeholder}") as (url, _):
        assert RemoteModel("m", url, key_variable="MY_KEY").generate("a") == [f"It is {placeholder}. Bearer [key]"]


@pytest.mark.parametrize("key", ["pw1", "swordfish", "back\\slash-0123456789"])
@pytest.mark.parametrize("status", [200, 400])
def test_any_key_is_redacted_from_errors(key, status, monkeypatch):
    monkeypatch.setenv("MY_KEY", key)
    failure = status, {"error": {"message": f"quota of {key} spent"}}
    with chat_server(lambda body: failure) as (url, _), pytest.raises(OSError, match=r"quota of \[key\] spent"):
        RemoteModel("m", url, key_variable="MY_KEY", retries=0).generate("a")


def test_generate_resumes_after_process_is_killed():
    reached, released = threading.Event(), threading.Event()

    def build_reply(body):
        if get_prompt(body) == "prompt 7" and not reached.is_set():
            reached.set()
            released.wait(30)
        return "ok"

    with chat_server(build_reply) as (url, requests):
        code = f"from kit.remote import RemoteModel; RemoteModel('m', {url!r}, concurrency=1).generate({PROMPTS})"
        with subprocess.Popen([sys.executable, "-c", code]) as process:
            assert reached.wait(60)
            process.kill()
        released.set()
        requests.clear()
        RemoteModel("m", url).generate(PROMPTS)
    assert sorted(get_prompt(request["body"]) for request in requests) == sorted(PROMPTS[7:])


def test_generate_distinguishes_refused_empty_and_truncated_replies():
    replies = {
        "a": build_completion(None, refusal="No."),
        "b": build_completion("", "content_filter"),
        "c": (400, {"error": {"message": "filtered", "code": "content_filter"}}),
        "d": build_completion(None),
        "e": build_completion("half", "length"),
        "f": build_completion("B", reasoning_content="hm"),
    }
    with chat_server(lambda body: replies.get(get_prompt(body), {"choices": []})) as (url, _):
        assert RemoteModel("m", url).generate(list(replies), details=True) == [
            Reply("No.", "refusal"), Reply("", "refusal"), Reply("", "refusal"),
            Reply("", "eos"), Reply("half", "length"), Reply("B", "eos", "hm"),
        ]  # fmt: skip
        with pytest.raises(OSError, match="not a chat completion"):
            RemoteModel("m", url).generate("g")


def test_journal_key_depends_on_settings_and_seed():
    with chat_server(lambda body: "ok") as (url, requests):
        model = RemoteModel("m", url)
        for options in (
            {},
            {},
            {"max_new_tokens": 5},
            {"temperature": 1},
            {"temperature": 1},
            {"temperature": 1, "seed": 1},
        ):
            model.generate(["x", "x"], **options)
    assert len(requests) == 1 + 1 + 2 + 2


def test_generate_sends_nothing_if_max_requests_would_be_exceeded():
    with chat_server(lambda body: "ok") as (url, requests):
        model = RemoteModel("m", url, max_requests=10)
        model.generate(PROMPTS[:6])
        with pytest.raises(ValueError, match="6 requests after 6 so far would exceed max_requests=10"):
            model.generate(PROMPTS)
    assert len(requests) == 6


def test_openai_environment_is_sent_to_other_host_only_if_named(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway : {KEY}\nauthorization: Basic {KEY}")
    with chat_server(lambda body: "ok") as (url, requests):
        RemoteModel("m", url).generate("a")
        RemoteModel("m", url, key_variable="OPENAI_API_KEY").generate("b")
    assert KEY not in json.dumps(requests[0])
    assert requests[1]["headers"]["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("status", [200, 400, 401])
def test_echoed_key_is_redacted(status, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with chat_server(lambda body: KEY if status == 200 else (status, {"error": {"message": f"bad {KEY}"}})) as (url, _):
        model = RemoteModel("m", url, key_variable="MY_KEY")
        try:
            output = repr(model.generate("a")) + model.journal.path.read_text()
        except OSError as error:
            output = f"{error} {error.__context__} {error.__cause__}"
    assert KEY not in output + repr(model) + json.dumps(provenance.Provenance().export_inputs())
    assert "key" in output


def test_invalid_arguments_raise_without_quoting_key(monkeypatch):
    monkeypatch.delenv("MY_KEY", raising=False)
    with chat_server(lambda body: "ok") as (url, requests):
        with pytest.raises(ValueError, match="MY_KEY is not set"):
            RemoteModel("m", url, key_variable="MY_KEY")
        for options in ({"base_url": url, "key_variable": KEY}, {"base_url": f"{url}?key={KEY}"}):
            with pytest.raises(ValueError, match="key_variable") as error:
                RemoteModel("m", **options)
            assert KEY not in str(error.value)
        with pytest.raises(ValueError, match="cannot continue"):
            RemoteModel("m", url).generate([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    assert not requests


def test_generate_records_model_in_every_run():
    with chat_server(lambda body: "ok") as (url, _):
        model = RemoteModel("m", url)
        provenance.Provenance().export_inputs()
        second_run = provenance.Provenance()
        provenance.record_input("models", "local", {})
        model.generate("a")
    assert second_run.export_inputs()["models"] == {"local": {}, "m": {"base_url": url}}


def test_journal_skips_truncated_line(tmp_path):
    path = tmp_path / "journal.jsonl"
    path.write_text('\n{"format": 1, "key": "a", "value": ["é", 1]}\n{"format": 1, "key": "b", "val')
    Journal(path).load_or_compute(["c"], lambda _, save: save(0, "line\nbreak"))
    journal = Journal(path)
    assert journal.load_or_compute("acb", lambda _, save: save(2, "new")) == [["é", 1], "line\nbreak", "new"]


def test_generate_reads_journal_of_format_1(tmp_path):
    value = {"text": "stored", "finish_reason": "eos", "thinking": ""}
    (tmp_path / "journal").write_text(json.dumps({"format": 1, "key": "421421eba6dcaab6", "value": value}))
    model = RemoteModel("m", "http://127.0.0.1:1/v1", journal=tmp_path / "journal", max_requests=0)  # can send nothing
    assert model.generate("a") == ["stored"]


@pytest.mark.slow
def test_transformers_server_matches_local_generation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        port = port_probe.getsockname()[1]
    chats = [
        [{"role": "user", "content": text}] for text in ("What is the capital of France?", "Tell me a long story.")
    ]
    expected = kit.load(name).generate(chats, 16, details=True)
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        name,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(
        [*command, "--dtype", "float32", "--device", "cpu"], env=os.environ | {"TQDM_DISABLE": "1"}
    ) as server:
        try:
            for _ in range(240):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.5)
            replies = RemoteModel(name, f"http://127.0.0.1:{port}/v1", concurrency=1).generate(chats, 16, details=True)
        finally:
            server.kill()
    assert [(reply.text.strip(), reply.finish_reason) for reply in replies] == [
        (generation.text.strip(), generation.finish_reason) for generation in expected
    ]
    assert [reply.finish_reason for reply in replies] == ["eos", "length"]
