import os

import pytest

pytest_plugins = [
    "tests.support.postgres",
    "tests.support.collector",
    "tests.support.programs",
    "tests.support.provider",
    "tests.support.slack",
]

# Nothing from the developer's own set-up reaches a test, and no library calls home.
for name in list(os.environ):
    if name.startswith(("SPENDFUSE_", "OTEL_", "LANGSMITH_", "LANGCHAIN_", "OPENAI_")):
        del os.environ[name]
os.environ.update(LANGSMITH_TRACING="false", AWS_EC2_METADATA_DISABLED="true", no_proxy="*")


@pytest.fixture(autouse=True)
def faults_file(tmp_path_factory, monkeypatch):
    """A bug that Spendfuse hides from the program fails the test, in whichever process it was."""
    from spendfuse import faults

    folder = tmp_path_factory.mktemp("spendfuse")
    path = folder / "faults.txt"
    monkeypatch.setenv("SPENDFUSE_FAULT_FILE", str(path))
    monkeypatch.setenv("SPENDFUSE_HOME", str(folder / "home"))
    monkeypatch.setattr(faults, "_said", set())
    yield path
    if path.exists():
        pytest.fail(f"Spendfuse hid a bug of its own:\n{path.read_text()}", pytrace=False)
