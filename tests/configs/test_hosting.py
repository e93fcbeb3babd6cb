import pytest

from continuo import Engine
from continuo.configs.hosting import load_hosting


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (path := tmp_path / "models.yaml").write_bytes(text.encode(encoding))
        return load_hosting({"config": path} | flags)

    return load


def test_a_file_without_models_is_a_list_of_one(load):
    hosting = load("model: some/model\nserved-model-name: mine", threads="3")
    (entry,) = hosting.entries
    assert entry.name == "mine"
    assert entry.is_engine
    assert hosting.settings_for(entry).engine.threads == 3


def test_flags_override_the_file_and_each_default_comes_first(load):
    hosting = load("port: 1\nmax-restarts: 2\nmodels:\n  tts: [{name: a}, {name: b, default: true}]", port="3")
    assert hosting.server.port == 3
    assert hosting.engine.max_restarts == 2
    assert [entry.name for entry in hosting.entries] == ["b", "a"]


def test_variables_expand_as_text_and_are_never_read_as_yaml(load, monkeypatch):
    monkeypatch.setenv("VOICE", "x\nlazy: true # {y}")
    monkeypatch.setenv("COUNT", "3")
    monkeypatch.delenv("UNSET", raising=False)
    lines = ["name: v-${UNSET:-usual}", "workers: ${COUNT}", "parameters:", "  a: ${VOICE}", "  b: $${VOICE} $5"]
    (entry,) = load("models:\n  tts:\n  - " + "\n    ".join(lines)).entries
    assert entry.name == "v-usual"
    assert entry.workers == 3
    assert not entry.lazy
    assert entry.parameters == {"a": "x\nlazy: true # {y}", "b": "${VOICE} $5"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_revisions_that_look_like_numbers_keep_their_spelling(load, encoding):
    text = "models:\r\n  llm:\r\n  - {name: 1.10, parameters: {revision: 0123, threads: 2}}\r\n  - name: 7\r\n"
    first, second = load(text, encoding).entries
    assert first.name == "1.10"
    assert first.parameters == {"revision": "0123", "threads": 2}
    assert second.name == "7"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: []", "must map each category"),
        ("models: {llm: {name: a}}", "to a list of models: Expected `array`, got `object`"),
        ("models: {llm: []}", "length >= 1"),
        ("models: {'': [{name: a}]}", "must map each category"),
        ("models: {llm: [a]}", "model 1 of llm must have a name"),
        ("models: {llm: [{plugin: continuo}]}", "missing required field `name`"),
        ("models: {llm: [{name: a, lazzy: true}]}", "unknown field `lazzy`"),
        ("models: {llm: [{name: a, name: b}]}", "name is given twice"),
        ("models: {llm: [{name: a}], tts: [{name: a}]}", "two models have the name 'a'"),
        ("models: {tts: [{name: a, default: true}, {name: b, default: true}]}", "more than one default"),
        ("models: {tts: [{name: a, plugin: piper, plugin_class: 'a:B'}]}", "both a plugin and a plugin_class"),
        ("models: {tts: [{name: a, workers: 0}]}", "workers"),
        ("models: {tts: [{name: '${CONTINUO_NO_SUCH}'}]}", "CONTINUO_NO_SUCH is not set"),
        ("model: m\nmodels: {llm: [{name: a}]}", "model belongs in one of those"),
        ("prot: 1\nmodels: {llm: [{name: a}]}", "port"),
        ("version: 2\nmodels: {llm: [{name: a}]}", "format version 2"),
        ("models: &loop {llm: [*loop]}", "contains itself"),
    ],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(ValueError, match=cause):
        load(text)


def test_the_python_api_refuses_a_list_of_models(tmp_path):
    (tmp_path / "models.yaml").write_text("models: {llm: [{name: a}]}")
    with pytest.raises(ValueError, match="only `continuo serve`"):
        Engine(config=tmp_path / "models.yaml")
