"""Real LangChain clients, pointed at a loopback provider. Each imports its package late."""

from importlib import import_module
from importlib.metadata import version

VENDORS = ("openai", "anthropic", "google")
ON_OLDEST_LANGCHAIN = version("langchain-core").startswith("1.0.")


def client_package(name):
    if ON_OLDEST_LANGCHAIN and name in ("langchain_google_genai", "langchain_openrouter"):
        import pytest

        pytest.skip(f"{name} over HTTP needs a newer langchain-core than 1.0")
    return import_module(name)


def chat_model(url, vendor="openai", **options):
    """`max_tokens`, `timeout` and `max_retries` (default 0) mean the same on every vendor."""
    options = {"api_key": "test-key", "max_retries": 0} | options
    if vendor == "openai":
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(**{"model": "gpt-4o", "base_url": f"{url}/v1"} | options)
    if vendor == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(**{"model": "claude-sonnet-4-6", "base_url": url} | options)
    if vendor == "google":
        model_class = client_package("langchain_google_genai").ChatGoogleGenerativeAI
        options["max_retries"] += 1  # this client counts attempts
        return model_class(**{"model": "gemini-2.5-pro", "base_url": url} | options)
    raise ValueError(f"{vendor!r} is not one of {VENDORS}")


def completion_model(url, **options):
    from langchain_openai import OpenAI

    defaults = {"model": "gpt-3.5-turbo-instruct", "api_key": "test-key", "max_retries": 0}
    return OpenAI(base_url=f"{url}/v1", **defaults | options)


def embedding_model(url, **options):
    from langchain_openai import OpenAIEmbeddings

    defaults = {"model": "text-embedding-3-small", "api_key": "test-key", "max_retries": 0}
    # The length check downloads a vocabulary.
    return OpenAIEmbeddings(
        base_url=f"{url}/v1", check_embedding_ctx_length=False, **defaults | options
    )
