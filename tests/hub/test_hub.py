"""Downloads from a mock Hub, into a cache that is shared with huggingface_hub."""

import base64
import hashlib
import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from harness import programs
from harness.hub import REPOSITORY, MockHub

WEIGHTS = "model.safetensors"
SETTINGS = "tokenizer_config.json"
TEMPLATES = "additional_chat_templates"
BUSY = (503, {"Retry-After": 0})
HANG_UP = (None, {})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    files = {
        "config.json": json.dumps({"model_type": "gpt2", "n_layer": 1}).encode(),
        "tokenizer.json": b"{}",
        WEIGHTS: random.Random(0).randbytes(300_000),
    }
    mock = MockHub(files)
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", mock.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield mock
    mock.stop()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub"


def fetch(what="all", name=REPOSITORY, retries="on", **keywords):
    return programs.tool(
        "copy_model", name, f"fetch={what}", f"retries={retries}", **keywords
    ).stderr


def cached(cache, file, revision="main"):
    """The bytes that huggingface_hub finds without the network, or None."""
    path = huggingface_hub.try_to_load_from_cache(REPOSITORY, file, cache, revision)
    return (cache / path).read_bytes() if isinstance(path, str) else None


def download_with_huggingface_hub(hub, cache, files):
    hub.cdn_host = "localhost"  # huggingface_hub tells a CDN from the Hub by its host name alone
    for file in files:
        huggingface_hub.hf_hub_download(
            REPOSITORY, file, cache_dir=cache, endpoint=hub.endpoint, token=False
        )


def test_only_what_is_asked_for_is_downloaded_and_only_once(hub):
    for what, file in [("", "config.json"), ("tokenizer", "tokenizer.json"), ("all", WEIGHTS)]:
        hub.requests.clear()
        fetch(what)
        assert {request.file for request in hub.downloads()} == {file}
    hub.requests.clear()
    fetch()
    assert {(request.method, request.file) for request in hub.requests} == {("HEAD", "config.json")}


@pytest.mark.parametrize("revision", ["main", "refs/pr/1"])
def test_huggingface_hub_accepts_our_cache(hub, cache, revision):
    fetch(name=f"{REPOSITORY}@{revision}")
    assert {file: cached(cache, file, revision) for file in hub.files} == hub.files
    report = huggingface_hub.scan_cache_dir(cache)
    assert not report.warnings and report.size_on_disk == sum(map(len, hub.files.values()))


def test_we_accept_huggingface_hubs_cache(hub, cache):
    download_with_huggingface_hub(hub, cache, hub.files)
    hub.requests.clear()
    fetch("cached")
    assert hub.requests == []
    fetch()
    assert hub.downloads() == []


def test_a_new_commit_reuses_the_files_that_did_not_change(hub, cache):
    fetch()
    hub.commit, hub.files["tokenizer.json"] = "d" * 40, b"[]"
    hub.requests.clear()
    fetch()
    assert {request.file for request in hub.downloads()} == {"tokenizer.json"}
    assert {file: cached(cache, file) for file in hub.files} == hub.files


@pytest.mark.parametrize("place", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_not_to_another_port(hub, tmp_path, place):
    (tmp_path / "token").write_text("from-file\n")
    fetch(env={"HF_TOKEN": "from-variable"} if place == "variable" else {})
    sent = {(request.on_cdn, request.token) for request in hub.requests}
    assert sent == {(False, f"Bearer from-{place}"), (True, None)}


def test_the_token_does_not_go_to_another_host_name(hub):
    elsewhere = f"http://localhost:{hub.front.server_port}/{REPOSITORY}/resolve/main/copy.bin"
    hub.files["copy.bin"] = hub.files[WEIGHTS]
    hub.weight_headers = {"Location": elsewhere}
    fetch(env={"HF_TOKEN": "secret"})
    assert {request.token for request in hub.requests if request.file == "copy.bin"} == {None}


def test_a_token_of_several_lines_is_refused_unseen(hub):
    message = fetch(env={"HF_TOKEN": "secret\r\nX-Other: 1"}, status=2)
    assert "one word" in message and "secret" not in message and hub.requests == []


def test_an_index_brings_its_files_and_no_others(hub, cache):
    hub.files["a.safetensors"] = hub.files.pop(WEIGHTS)
    hub.files |= {"b b.safetensors": b"b", "unused.safetensors": b"c"}
    index = {"weight_map": {"x": "a.safetensors", "y": "b b.safetensors", "z": "a.safetensors"}}
    hub.files[WEIGHTS + ".index.json"] = json.dumps(index).encode()
    fetch()
    assert [file for file in hub.files if cached(cache, file) is None] == ["unused.safetensors"]
    fetch("cached")


def test_a_cut_off_download_goes_on_by_itself(hub, cache):
    hub.damage = lambda body: body[:120_000]
    fetch()
    ranges = [request.range for request in hub.downloads() if request.on_cdn]
    assert ranges == [None, "bytes=120000-", "bytes=240000-"]
    assert cached(cache, WEIGHTS) == hub.files[WEIGHTS]


@pytest.mark.parametrize(("serves_ranges", "valid"), [(True, True), (False, True), (True, False)])
def test_the_next_run_resumes_a_failed_download(hub, cache, serves_ranges, valid):
    start = hub.files[WEIGHTS][:1000] if valid else bytes(1000)
    hub.damage = lambda body: start if body == hub.files[WEIGHTS] else b""
    assert "run again to resume" in fetch(retries="off", status=2)
    assert cached(cache, WEIGHTS) is None
    hub.damage, hub.serves_ranges = lambda body: body, serves_ranges
    hub.requests.clear()
    fetch()
    ranges = [request.range for request in hub.downloads() if request.on_cdn]
    assert ranges == ["bytes=1000-"] + [None] * (not valid)
    assert cached(cache, WEIGHTS) == hub.files[WEIGHTS]


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda body: body[::-1], "does not have the hash"), (lambda body: body + b"!", "sent more")],
)
def test_wrong_bytes_never_enter_the_cache(hub, cache, damage, words):
    hub.damage = damage
    assert words in fetch(status=2)
    assert cached(cache, WEIGHTS) is None


def test_processes_share_one_download(hub):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, ["all"] * 4))
    assert sum(request.on_cdn for request in hub.downloads()) == 1


def test_a_bad_size_is_refused_and_a_tag_cannot_lead_out_of_the_cache(hub, tmp_path):
    hub.weight_headers = {"X-Linked-Size": -1}
    assert "no valid size and hash" in fetch(status=2)
    hub.weight_headers = {"X-Linked-Etag": '"../../../escaped"'}
    fetch()
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_commit_or_an_index_cannot_lead_out_of_the_cache(hub, tmp_path):
    del hub.files[WEIGHTS]
    index = {"weight_map": {"x": "../../../../escaped.safetensors"}}
    hub.files |= {WEIGHTS + ".index.json": json.dumps(index).encode(), "escaped.safetensors": b"x"}
    commit, hub.commit = hub.commit, "../../../escaped"
    assert "cannot reach" in fetch(status=2)
    hub.commit = commit
    assert "in the same folder" in fetch(status=2)
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_redirect_to_a_local_file_is_not_followed(hub, tmp_path):
    (tmp_path / "local").write_bytes(hub.files[WEIGHTS])
    hub.weight_headers = {"Location": (tmp_path / "local").as_uri()}
    assert "not an http" in fetch(status=2)


@pytest.mark.parametrize(
    ("name", "refusals", "words"),
    [
        (REPOSITORY, [(401, {"X-Error-Code": "GatedRepo"})], "accept its terms"),
        (REPOSITORY, [BUSY] * 6, "cannot reach"),
        (REPOSITORY + "@nothing", [], "no revision nothing"),
        ("some-owner/tinny", [], "check its spelling"),
    ],
)
def test_a_refusal_is_explained(hub, name, refusals, words):
    hub.refusals = list(refusals)
    assert words in fetch(name=name, status=2)


@pytest.mark.parametrize(
    ("refusals", "waits"),
    [
        ([(503, {})], [1]),
        ([BUSY, (429, {})], [0, 2]),
        ([(429, {"Retry-After": 0})] * 5, [0] * 5),
        ([BUSY, (429, {"RateLimit": '"resolvers";r=0;t=0'})], [0, 1]),
        ([HANG_UP], [1]),
    ],
)
def test_an_outage_or_a_rate_limit_is_waited_out(hub, cache, refusals, waits):
    hub.refusals = list(refusals)
    assert list(map(int, re.findall(r"trying again in (\d+) s", fetch()))) == waits
    assert cached(cache, WEIGHTS) == hub.files[WEIGHTS]


def test_a_download_backs_off_too(hub, cache):
    hub.file_refusals["cdn"] = [BUSY] * 5
    fetch()
    assert cached(cache, WEIGHTS) == hub.files[WEIGHTS]


@pytest.mark.parametrize("file", [SETTINGS, "generation_config.json", f"{TEMPLATES}/tools.jinja"])
def test_no_failure_leaves_a_file_out(hub, cache, file):
    hub.files[file] = b"{ }"
    asked = file.split("/")[0]
    hub.file_refusals[asked] = [BUSY] * 6
    assert asked in fetch("tokenizer", status=2).splitlines()[-1]
    fetch("tokenizer", env={"HF_HUB_OFFLINE": 1}, status=2)
    hub.file_refusals[asked] = [BUSY]
    fetch("tokenizer")
    assert cached(cache, file) == b"{ }"


def test_the_code_that_auto_map_names_is_fetched_with_its_imports(hub, cache):
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModel": "modeling.Model"}}
    hub.files |= {
        "config.json": json.dumps(config).encode(),
        SETTINGS: json.dumps({"auto_map": {"AutoTokenizer": [None, "splitter.Fast"]}}).encode(),
        "modeling.py": b"from .layers import Block",
        "layers.py": b"Block = 1",
        "splitter.py": b"Fast = 1",
        "unused.py": b"pass",
    }
    fetch("tokenizer")
    assert {file for file in hub.files if cached(cache, file) is None} == {WEIGHTS, "unused.py"}


def test_a_busy_hub_is_asked_for_what_a_cached_copy_lacks(hub, cache):
    hub.files[SETTINGS] = b"{ }"
    fetch("")
    hub.refusals = [BUSY] * 2
    fetch()
    assert cached(cache, SETTINGS) == b"{ }"


def test_out_of_reach_another_programs_cache_serves_at_once_if_it_is_complete(hub, cache):
    hub.files[SETTINGS] = b"{ }"
    download_with_huggingface_hub(hub, cache, hub.files)
    hub.stop()
    assert "trying again" not in fetch()
    next(cache.glob(f"*/snapshots/*/{SETTINGS}")).unlink()
    assert SETTINGS in fetch(retries="off", status=2)
    assert SETTINGS in fetch(env={"HF_HUB_OFFLINE": 1}, status=2)


def test_a_mirror_need_not_list_folders(hub):
    hub.file_refusals[TEMPLATES] = [(403, {})]
    fetch()
    assert not hub.file_refusals[TEMPLATES]


def test_a_source_that_is_opened_again_keeps_its_commit(hub, cache):
    fetch()
    hub.commit, hub.files[WEIGHTS] = "d" * 40, b"newer"
    hub.refusals = [BUSY]
    programs.tool("copy_model", REPOSITORY, "fetch=all", "reopen=on")
    assert cached(cache, WEIGHTS) != b"newer"


def test_a_read_only_cache_serves(hub, cache):
    download_with_huggingface_hub(hub, cache, hub.files)
    programs.run(["chmod", "-R", "a-w", cache])
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    command = [*unprivileged, programs.BUILD / "tests/copy_model", REPOSITORY, "fetch=all"]
    try:
        programs.run(command)
        hub.refusals = [(200, {"X-Repo-Commit": "d" * 40})]
        assert "read-only; using the cached copy" in programs.run(command).stderr
        assert not list(cache.rglob(".no_exist"))
    finally:
        programs.run(["chmod", "-R", "u+w", cache])


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Length": None},
        {"ETag": f'"{hashlib.md5(b"").hexdigest()}"'},
        {"ETag": '"5f3a-1"', "Content-Length": None},
    ],
)
def test_a_mirror_may_give_no_size_and_any_tag(hub, cache, tmp_path, headers):
    hub.small_headers = headers
    download_with_huggingface_hub(hub, tmp_path / "theirs", ["config.json"])
    fetch()
    assert {file: cached(cache, file) for file in hub.files} == hub.files


def test_a_redirect_to_another_port_is_followed_without_the_token(hub, cache):
    with MockHub({}) as front:
        front.resolve = lambda path, _: (308, {"Location": hub.endpoint + path}, b"")
        fetch(env={"HF_ENDPOINT": front.endpoint, "HF_TOKEN": "secret"})
    assert {file: cached(cache, file) for file in hub.files} == hub.files
    assert {request.token for request in hub.requests} == {None}


def test_an_expired_token_is_named_as_the_cause(hub, tmp_path):
    (tmp_path / "token").write_text("secret")
    hub.refusals = [(401, {"X-Error-Message": "Invalid credentials in Authorization header"})]
    message = fetch(status=2)
    assert f"{tmp_path}/token, which is invalid or has expired" in message
    assert "secret" not in message


def test_the_endpoints_password_goes_to_it_alone(hub):
    endpoint = hub.endpoint.replace("//", "//me:p%40ss@")
    fetch(env={"HF_ENDPOINT": endpoint, "HF_TOKEN": "token"})
    sent = {(request.on_cdn, request.token) for request in hub.requests}
    assert sent == {(False, "Basic " + base64.b64encode(b"me:p@ss").decode()), (True, None)}


def test_no_message_shows_a_password_or_a_signature(hub):
    place = hub.endpoint.removeprefix("http://")
    env = {"HF_ENDPOINT": f"http://me:secret@{place}"}
    messages = []
    for refusals in [
        [BUSY] * 6,
        [(401, {})],
        [(403, {})],
        [(403, {"X-Error-Code": "GatedRepo"})],
        [(200, {"X-Repo-Commit": hub.commit})],
        [(302, {"Location": f"ftp://me:secret@{place}/file"})],
        [(302, {"Location": f"ftp://{place}/file?Signature=secret"})],
    ]:
        hub.refusals = refusals
        messages.append(fetch(env=env, status=2))
    hub.stop()
    for variables in [
        env,
        {"HF_ENDPOINT": f"me:secret@{place}"},
        {"HF_ENDPOINT": f"http://me:se/secret@{place}"},
        {"http_proxy": f"http://me:secret@{place}"},
    ]:
        messages.append(fetch(env=variables, retries="off", status=2))
    assert [text for text in messages if "secret" in text or place not in text] == []


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "bert"}'
    assert "supported types" in fetch(status=2)
    assert WEIGHTS not in {request.file for request in hub.requests}


def test_out_of_reach_the_cache_serves_what_it_has(hub):
    fetch("tokenizer")
    hub.stop()
    assert "using the cached copy" in fetch("tokenizer")
    message = fetch(retries="off", status=2).splitlines()[-1]
    assert "cannot reach" in message and WEIGHTS in message
    assert "cannot reach" in fetch("tokenizer", name="gpt2", retries="off", status=2)


def test_offline_nothing_is_sent(hub):
    assert "HF_HUB_OFFLINE" in fetch(env={"HF_HUB_OFFLINE": "yes"}, status=2)
    fetch("", name="gpt2-xl")
    assert hub.requests == []


def test_a_model_that_transformers_cached_under_its_alias_serves_offline(hub, cache):
    fetch()
    (cache / "models--some-owner--tiny").rename(cache / "models--gpt2")
    fetch(name="gpt2", env={"HF_HUB_OFFLINE": "1"})
    hub.stop()
    assert "trying again" not in fetch(name="gpt2")
    next(cache.glob("*/snapshots/*/tokenizer.json")).unlink()
    fetch(name="gpt2", env={"HF_HUB_OFFLINE": "1"})
    assert "cannot reach" in fetch(name="gpt2", retries="off", status=2)


@pytest.mark.parametrize(
    "name", ["run/modle", "./gpt2", "a/b/c", "gtp2", "a/config.json", "a/..", "a/b@../c", "a/b--c"]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "run").mkdir()
    assert "no such file or folder" in fetch(name=name, status=2)
    assert hub.requests == []
