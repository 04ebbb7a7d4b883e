import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.tenants import hash_key
from tidegate.cli import main
from tidegate.config.file import ConfigError, load_config

MODEL = "models:\n  m:\n    replicas:\n      urls: [http://127.0.0.1:8000]\n"
TENANT = f"tenants:\n  a:\n    keys: ['{hash_key('k')}']\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content):
        path = Path("c.yaml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_everything_but_the_replicas_has_a_default(write):
    config = load_config(write(MODEL))
    assert (str(config.listen), str(config.admin_listen)) == ("127.0.0.1:8080", "127.0.0.1:8081")
    model = config.models["m"]
    assert (model.max_num_seqs, model.queue.size, model.queue.timeout_s) == (256, 4096, 30)
    assert (model.liveness.hang_after_s, config.limits.body_bytes) == (40, 32 * 2**20)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            MODEL + "    liveness:\n      hang_aftr: 9s",
            "c.yaml:6: models.m.liveness.hang_aftr: there is no such key; did you mean `hang_after`?",
        ),
        (MODEL + "    liveness: {hang_after_s: 9}", "did you mean `hang_after`?"),
        (
            MODEL + "    liveness: {hang_after: soon}",
            "c.yaml:5: models.m.liveness.hang_after: 'soon' is not a duration",
        ),
        (
            MODEL + "    max_num_seqs: many",
            "c.yaml:5: models.m.max_num_seqs: Input should be a valid integer",
        ),
        (MODEL + "    scale: 3", "models.m.scale: this should be a mapping"),
        (MODEL + "    profile: nowhere.json", "c.yaml:5: models.m: cannot read the profile nowhere.json"),
        (MODEL + "    api_key_env: NOT_SET_ANYWHERE", "the variable that api_key_env names must be set"),
        (MODEL + "    ca_file: c.yaml", "ca_file c.yaml cannot be used"),
        (
            MODEL + "    hosted: {url: 'https://example.invalid/v1'}",
            "say when requests may go to the provider",
        ),
        (MODEL + "    hosted: {url: 'http://example.invalid/v1', when: [down]}", "use https"),
        (MODEL + "retention_size: .inf", "c.yaml:5: retention_size: a size must be finite"),
        (MODEL + "retention: !!bool maybe", "does not fit its !! tag"),
        (MODEL + TENANT.replace("  a:", "  no:"), "put it in quotes"),
        (MODEL + "  m: {}", "c.yaml:5: `m` is given twice"),
        (MODEL + "  n: {}", "c.yaml:5: models.n: say what serves it"),
        (MODEL + "listen: 8080", "c.yaml:5: listen: 8080 is not an address"),
        (MODEL + "listen: 0.0.0.0:8080", "set `allow_anonymous_clients: true`"),
        (MODEL + "admin_token_file: nowhere", "c.yaml:5: admin_token_file nowhere cannot be read"),
        (MODEL + TENANT + "admin_listen: '[::]:8081'", "set `admin_token_env`"),
        (MODEL + TENANT + "    models: [x]", "c.yaml:8: tenants.a.models names 'x'"),
        (MODEL + TENANT + TENANT.replace("tenants:\n  a", "  b"), "have the same key"),
        (MODEL + "\tlisten: x", "c.yaml:5: this is not valid YAML"),
        (MODEL.encode() + b"# caf\xe9", "c.yaml:5: this is not UTF-8"),
        ("", "a config is a mapping"),
        ("model: {}", "did you mean `models`?"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_line(write, content, complaint):
    with pytest.raises(ConfigError) as error:
        load_config(write(content))
    assert complaint in str(error.value)


def test_a_key_written_in_place_of_its_hash_is_not_repeated_in_the_error(write):
    with pytest.raises(ConfigError, match="tidegate key") as error:
        load_config(write(MODEL + "tenants: {a: {keys: [sk-hunter2]}}"))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(write, encoding):
    assert load_config(write(MODEL.replace("\n", "\r\n").encode(encoding))) == load_config(write(MODEL))


def test_check_config_exits_1_on_a_mistake_and_gives_a_schema(write):
    def run(*arguments):
        result = CliRunner().invoke(main, ["check-config", *map(str, arguments)])
        return result.exit_code, json.loads(result.stdout)

    assert run(write(MODEL), "--json") == (0, {"ok": True, "problems": []})
    assert run(write(MODEL + "lisen: x"), "--json")[0] == 1
    sections = run("--schema")[1]["$defs"]
    assert "hang_after" in sections["LivenessSettings"]["properties"]
    assert sections["GatewaysSettings"]["properties"]["listen"]["default"] == "0.0.0.0:8082"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("listen:\N{NO-BREAK SPACE}127.0.0.1:1\nmodels: {}\n", "line 1 has a no-break space"),
        ("models:\n  m:\n    max_num_seqs:\n", ":3: models.m.max_num_seqs: it has no value"),
    ],
)
def test_a_mistake_that_cannot_be_seen_is_named(tmp_path, text, cause):
    (path := tmp_path / "tidegate.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=cause):
        load_config(path)
