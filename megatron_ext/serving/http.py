"""The project's HTTP client. It sends an API key only to the server that it is for, and keeps it out of errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx

from megatron_ext.errors import UserError, one_line, require

_OPENAI = ("https", "api.openai.com", None)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_WORTH_RETRYING = {408, 409, 425, 429}
_KEY_REFUSED = {401, 403}


class RequestFailed(UserError):
    """A request that got an error, or no response."""

    def __init__(self, problem: str, response: httpx.Response | None = None) -> None:
        super().__init__(problem)
        self.response = response

    @property
    def is_worth_retrying(self) -> bool:
        return self.response is None or self.response.is_server_error or self.response.status_code in _WORTH_RETRYING


class Server:
    """The connections to one server, for use from threads or an event loop. Redirects are not followed."""

    def __init__(
        self, url: str, timeout_s: float | None, key_env: str | None = None, section: str = "", proxied: bool = False
    ) -> None:
        """`key_env` is the value of `section`.api_key_env. With `proxied`, the environment's proxy settings apply."""
        self.url, address = url, httpx.URL(url)
        is_openai = (address.scheme, address.host, address.port) == _OPENAI
        variable = key_env or ("OPENAI_API_KEY" if is_openai else None)
        self._key = os.environ.get(variable, "").strip() if variable else ""
        require(self._key.isascii() and self._key.isprintable(), f"${variable} holds no valid API key.")
        require(
            # The message leaves out the variable's name, which may be the key itself, given by mistake.
            self._key or not key_env,
            f"{section}.api_key_env names a variable that is empty or unset. Export the key in it, or set null.",
        )
        self._key_advice = f"Set {section}.api_key_env to the variable that holds this server's key"
        if self._key:
            self._key_advice = f"Check the key in ${variable}"
        proxy_would_see_key = bool(self._key) and address.scheme == "http"
        self._options: dict[str, Any] = {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {self._key}"} if self._key else {},
            "timeout": timeout_s,
            "trust_env": proxied and address.host not in _LOOPBACK and not proxy_would_see_key,
            # Callers limit their own requests.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32),
        }
        self._client = httpx.Client(**self._options)

    def get(self, path: str) -> httpx.Response:
        with self._failing():
            return self._client.get(path).raise_for_status()

    def post(self, path: str, body: Any) -> Any:
        with self._failing():
            return self._client.post(path, json=body).raise_for_status().json()

    async def post_async(self, path: str, body: Any) -> Any:
        with self._failing():
            return (await self._async_client.post(path, json=body)).raise_for_status().json()

    def close(self) -> None:
        self._client.close()

    async def close_async(self) -> None:
        self.close()
        await self._async_client.aclose()

    def without_key(self, text: str) -> str:
        """Returns the text on one line, with the API key masked. A server's error may quote what it was sent."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())

    @cached_property
    def _async_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(**self._options)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            response = error.response
            problem = f"HTTP {response.status_code} {self.without_key(response.text)[:300]}"
            if response.status_code in _KEY_REFUSED:
                problem += f". {self._key_advice}"
            raise RequestFailed(problem, response) from None
        except (httpx.HTTPError, ValueError) as error:
            raise RequestFailed(f"{type(error).__name__}: {self.without_key(one_line(error))}") from None
