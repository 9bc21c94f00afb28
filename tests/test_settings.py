import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from spendfuse.errors import ConfigurationError
from spendfuse.settings import Settings, local_token, local_tokens, token_path


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    for name in ("RULES", "URL", "OFFLINE", "APP_TOKEN", "READ_TOKEN", "ADMIN_TOKEN"):
        monkeypatch.delenv(f"SPENDFUSE_{name}", raising=False)
    monkeypatch.setenv("SPENDFUSE_HOME", str(tmp_path))


def test_values_are_read_as_people_paste_them(monkeypatch):
    monkeypatch.setenv("SPENDFUSE_URL", " https://spend.example.com/prefix/\n")
    monkeypatch.setenv("SPENDFUSE_APP_TOKEN", "new-secret, old-secret\n")
    monkeypatch.setenv("SPENDFUSE_OFFLINE", "Allow")
    monkeypatch.setenv("SPENDFUSE_RULES", "")
    settings = Settings.from_environment()
    assert settings.url == "https://spend.example.com/prefix"
    assert (settings.app_token, settings.offline_allow) == ("new-secret", True)
    assert "secret" not in repr(settings)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"URL": "http://a", "RULES": "b.yaml"}, "both set"),
        ({"URL": "localhost:4380"}, "must look like"),
        ({"URL": "http://a:port"}, "must look like"),
        ({"URL": "http://me:secret@a"}, "must look like"),
        ({"OFFLINE": "yes"}, "allow or block"),
        ({"URL": "http://a", "APP_TOKEN": "secret\u200b"}, "SPENDFUSE_APP_TOKEN holds"),
    ],
)
def test_a_mistake_names_its_variable_and_no_secret(monkeypatch, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(f"SPENDFUSE_{name}", value)
    with pytest.raises(ConfigurationError, match=said) as raised:
        Settings.from_environment()
    assert "secret" not in str(raised.value)


def test_collectors_that_start_together_agree_on_private_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("SPENDFUSE_READ_TOKEN", "given")
    home = tmp_path / "new"
    assert local_tokens(home) == {"read": "given"}

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(lambda _: local_tokens(home, create=True), range(8))

    assert all(tokens == first for tokens in others)
    assert local_token(home, "admin") == first["admin"] != first["app"]
    assert sorted(path.name for path in home.iterdir()) == ["admin-token", "app-token"]
    assert token_path(home, "admin").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "variables", "service"),
    [
        (["bot.py", "x"], {}, "bot"),
        (["-m", "bot", "x"], {}, "bot"),
        (["bot.py"], {"OTEL_SERVICE_NAME": "api"}, "api"),
        (["bot.py"], {"OTEL_RESOURCE_ATTRIBUTES": "a=b,service.name=my%20api"}, "my api"),
    ],
)
def test_the_service_is_named_even_before_the_program_starts(
    tmp_path, arguments, variables, service
):
    (tmp_path / "bot.py").touch()
    (tmp_path / "sitecustomize.py").write_text(
        "from spendfuse.settings import Settings; print(Settings.from_environment().service)"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "OTEL_SERVICE_NAME": "", **variables}
    printed = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment)
    assert printed.decode().strip() == service
