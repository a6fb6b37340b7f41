"""A real OpenID Connect provider, whose keys a test can rotate."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx2
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from perdure.embedded.service import free_port
from tests.support.helpers import eventually, prepared

AUDIENCE = "https://perdure.example"


def new_signing_key():
    key = RSAAlgorithm.to_jwk(rsa.generate_private_key(65537, 2048), as_dict=True)
    return {name: value for name, value in key.items() if name != "key_ops"} | {"kid": uuid4().hex}


class IdentityProvider:
    """`holders` has the claims of each who can get a token."""

    def __init__(self, holders):
        self._folder, self._port, self._holders = prepared("oidc"), free_port(), holders
        self.url, self._process = f"http://127.0.0.1:{self._port}", None

    def start(self, inspector_url):
        """With a new signing key, and none of the earlier ones."""
        self.stop()
        setup = {"port": self._port, "keys": [new_signing_key()], "holders": self._holders, "inspector": inspector_url}
        command = ["node", Path(__file__).with_name("oidc_provider.mjs"), json.dumps(setup)]
        self._process = subprocess.Popen(command, cwd=self._folder, stdin=subprocess.PIPE)
        eventually(self._answers)

    def stop(self):
        if self._process:
            self._process.communicate()
        self._process = None

    def token(self, holder, audience=AUDIENCE):
        form = {"grant_type": "client_credentials", "resource": audience}
        answer = httpx2.post(f"{self.url}/token", data=form, auth=(holder, "secret"), verify=False)
        return answer.raise_for_status().json()["access_token"]

    def _answers(self):
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.url}/jwks", verify=False).is_success
