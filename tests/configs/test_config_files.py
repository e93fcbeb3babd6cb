"""Variables, keys, numbers and odd characters in config files and flags."""

import os

import pytest

from continuo.configs.access import api_key
from continuo.configs.hosting import load_hosting
from continuo.configs.settings import load_all_settings
from continuo.entrypoints.cli.main import main, parse_arguments


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    for name in ("CONTINUO_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "c.yaml").write_text(text)
        return load_hosting({"config": path})

    return load


def test_variables_expand_in_a_file_of_one_model(load, monkeypatch):
    monkeypatch.setenv("KEY", "a #b: c")
    settings = load("model: m\napi-key: ${KEY}\nport: ${NO_SUCH:-81}\nchat-template: ${KEY}.jinja\nrevision: $${KEY}")
    assert settings.server.api_key == "a #b: c"
    assert settings.server.port == 81
    assert settings.engine.chat_template == "a #b: c.jinja"
    assert settings.engine.revision == "${KEY}"
    with pytest.raises(ValueError, match="variable NO_SUCH is not set"):
        load("model: m\napi-key: ${NO_SUCH}")


@pytest.mark.parametrize("comment", ["#note", "# note"])
def test_a_comment_may_follow_a_key(load, comment):
    assert load(f"model: m\napi-key: abc {comment}").server.api_key == "abc"


def test_a_template_of_format_version_1_keeps_its_dollars(load):
    template = "Write ${name}, $${name} or ${HOME}. {{ messages[0].content }}"
    assert load(f"version: 1\nmodel: m\nchat-template: '{template}'").engine.chat_template == template


@pytest.mark.parametrize("rest", ["model: m", "models: {llm: [{name: a}]}"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("api-key:", "line 1: api-key is blank"),
        ("api-key: #abc", "api-key is blank"),
        ("api_key: null", "api_key is blank"),
        ("api-key: &abc", "api-key is blank"),
        ("api-key: ''", "not empty"),
        ("api-key: ${NO_SUCH:-}", "not empty"),
        ("served-model-name: a\n  api-key:abc", "runs on into api-key"),
        ("ssl-certfile:", "ssl-certfile is blank"),
        ("ssl-keyfile: ' '", "not empty"),
        ("host: ''", "not empty"),
        ("allowed-hosts: https://a.example", "not like llm.example.com"),
        ("allowed-origins: https://*.example.com", "like https://example.com"),
    ],
)
def test_a_protection_that_would_be_lost_stops_start_up(load, line, cause, rest):
    with pytest.raises(ValueError, match=cause):
        load(f"{line}\n{rest}")


@pytest.mark.parametrize(
    ("text", "key"), [("abc  # the key", "abc"), ("abc#def", "abc#def"), ("'#abc' #def", "#abc"), ("0123", "0123")]
)
def test_keys_are_read_whole(load, text, key):
    assert load(f"model: m\napi-key: {text}").server.api_key == key


def test_a_key_under_an_engine_is_refused_and_a_plugin_may_have_one(load):
    with pytest.raises(ValueError, match="api-key is the server's setting"):
        load("models: {llm: [{name: a, parameters: {model: m, api-key: k}}]}")
    assert load("models: {llm: [{name: a, plugin_class: 'a:B', parameters: {api_key: k}}]}").server.api_key is None


@pytest.mark.parametrize(
    "line",
    [
        "api-key: sesame: x",
        'api-key: "sesame',
        'api-key: "sesame\\q"',
        "api-key: *sesame",
        "api-key: !sesame",
        "api-key: !sesame!a b",
        "api-key: @sesame",
        "api-key: |sesame",
        "api-key: [sesame, [x]]",
        "api-key: {sesame}",
        "api-key: {{ sesame }}",
        "api-key: sesame\x07",
        "api-key:sesame",
        "api-key=sesame: x",
        "api-key: sesame\n  port: 1",
        "api-key: sesame\napi_key: sesame2",
        "\tapi-key: sesame",
    ],
)
def test_no_error_shows_the_key(load, line):
    with pytest.raises(ValueError, match=r"c\.yaml") as caught:
        load(f"model: m\n{line}\n")
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    "argv",
    [
        ["chat", "m", "--api-key", "sesame"],
        ["serve", "m", "--api_keys=sesame"],
        ["serve", "m", "--apikey", "sesame"],
        ["batch", "m", "-i", "a", "-o", "b", "--api-key", "first", "sesame"],
        ["--api-key=sesame", "serve"],
    ],
)
def test_no_usage_error_shows_the_key(argv, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(argv)
    error = capsys.readouterr().err
    assert "(not shown)" in error
    assert "sesame" not in error


def test_the_key_comes_from_the_flag_then_our_variable_then_vllms(monkeypatch):
    assert api_key(None) is None
    monkeypatch.setenv("VLLM_API_KEY", "theirs\n")
    assert api_key(None) == "theirs"
    monkeypatch.setenv("CONTINUO_API_KEY", "ours")
    assert api_key(None) == "ours"
    assert api_key("given") == "given"


@pytest.mark.parametrize(
    ("value", "cause"),
    [("", "not empty"), ("${KEY}", "not replaced"), ("$KEY", "not replaced"), ("$(KEY)", "not replaced")],
)
def test_a_secret_that_failed_to_load_stops_start_up(monkeypatch, capsys, value, cause):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert main(["serve", "/no/model", "--port", "0"]) == 1
    error = capsys.readouterr().err
    assert "in VLLM_API_KEY" in error
    assert cause in error


def test_a_config_that_comes_through_a_pipe_keeps_its_key(capsys):
    reader, writer = os.pipe()
    os.write(writer, b"api-key: $KEY\n")
    os.close(writer)
    assert main(["serve", "/no/model", "--port", "0", "--config", f"/dev/fd/{reader}"]) == 1
    os.close(reader)
    assert "the API key in --api-key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nmax-model-len: 32.000", "max-model-len is ambiguous: 32.000 could mean 32000 or 32; write"),
        ("model: m\nmax-model-len: 32,768", "could mean 32768 or 32.768; write 32768$"),
        ("model: m\nkv-cache-tokens: 1.000.000", "no separator, as 1000000"),
        ("model: m\nkv-cache-tokens: 32\u00a0000", "no separator, as 32000"),
        ("model: m\nsession-timeout: 1.800", "write 1800 or 1.8$"),
        ("model: m\nsession-timeout: 1.125", "write 1125 or 1.1250$"),
        ("models: {tts: [{name: a, load-timeout: 3.600}]}", "could mean 3600 or 3.6"),
    ],
)
def test_a_number_that_has_two_readings_is_refused(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_a_number_that_has_one_reading_is_taken(load):
    lines = ["gpu-memory-utilization: 1.000", "transfer-timeout: 0.125", "session-timeout: 1.1250", "port: 8_001"]
    settings = load("\n".join(["model: m", *lines]))
    assert settings.engine.gpu_memory_utilization == 1
    assert settings.engine.transfer_timeout == 0.125
    assert settings.engine.session_timeout == 1.125
    assert settings.server.port == 8001


@pytest.mark.parametrize(
    "argv",
    [
        ["serve", "m", "--max-model-len", "32.000"],
        ["chat", "m", "--max-tokens", "32.000"],
        ["bench", "serve", "--request-rate", "32.000"],
        ["bench", "serve", "--num-prompts", "32,000"],
    ],
)
def test_a_flag_that_has_two_readings_is_refused(argv, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        raise SystemExit(main(argv))
    assert "could mean 32000 or 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    ["port:\u00a01", "port: 1\u00a0", "port: \u00a01", "\u00a0port: 1", "port\u00a0: 1", "port: 1\u00a0# a", "\u00a0"],
)
@pytest.mark.parametrize("after", ["", "\nthreads: 1"])
def test_a_no_break_space_is_named(load, line, after):
    with pytest.raises(ValueError, match=r"line 2 has the character U\+00A0 \(no-break space\)"):
        load(f"model: m\n{line}{after}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\nmodel: m\n```", "line 1 is a Markdown fence"),
        ("model: m\nlora-modules:\n\ta: b", "line 3 is indented with a tab"),
        ("model: \u201cm\u201d", "line 1 has curly quotes"),
    ],
)
def test_what_pasting_leaves_is_named(load, text, cause):
    with pytest.raises(ValueError, match=cause):
        load(text)


def test_a_no_break_space_may_be_text(load):
    settings = load("# a\u00a0\nmodel: my\u00a0model\nserved-model-name: '\u00a0a'")
    assert settings.engine.model == "my\u00a0model"
    assert settings.server.served_model_name == "\u00a0a"


def test_a_nested_value_keeps_its_spelling(load):
    settings = load("model: m\nspeculative-config: {method: draft_model, model: d, revision: 0123}")
    assert settings.engine.speculative_config.revision == "0123"


def test_nulls_that_mean_something_are_accepted(tmp_path):
    (path := tmp_path / "dumped.yaml").write_text("model: m\nssl-certfile: null\nallowed-origins: 'null'\n")
    settings = load_all_settings({"config": path})
    assert settings.server.ssl_certfile is None
    assert settings.server.allowed_origins == ("null",)
