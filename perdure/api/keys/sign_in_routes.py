"""Routes by which the inspector signs a person in with the identity provider. They need no key."""

from fastapi import Request
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.oidc import IdentityProvider
from perdure.api.shapes import Input
from perdure.domain.errors import Conflict

routes = routing.router("keys")


class SignInOffer(BaseModel):
    url: str | None = Field(description="Where to send the browser. Null if the server takes only keys there.")


class SignInCode(Input):
    code: str = Field(max_length=10_000)
    code_verifier: str = Field(max_length=128)
    redirect_uri: str = Field(max_length=2_000)


class SignedIn(BaseModel):
    token: str


@routes.get("/sign-in")
async def begin_sign_in(request: Request) -> SignInOffer:
    provider = _provider(request)
    return SignInOffer(url=await provider.sign_in_url() if provider else None)


@routes.post("/sign-in")
async def finish_sign_in(request: Request, body: SignInCode) -> SignedIn:
    """Trades the provider's code for a token. The server does that, so the page talks to no other site."""
    if not (provider := _provider(request)):
        raise Conflict("Nobody signs in here, since PERDURE_OIDC_CLIENT_ID is not set.")
    return SignedIn(token=await provider.token_for(body.code, body.code_verifier, body.redirect_uri))


def _provider(request: Request) -> IdentityProvider | None:
    services = request.app.state.services
    return services.access.provider if services.runtime.settings.oidc_client_id else None
