// The package oidc-provider, set up for the tests. Whoever comes to sign in is taken to be the `login_hint`.
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const { port, keys, holders, inspector } = JSON.parse(process.argv[2]);
const { default: Provider } = await import(pathToFileURL(createRequire(`${process.cwd()}/`).resolve("oidc-provider")));
const machine = { client_secret: "secret", grant_types: ["client_credentials"], response_types: [] };

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys },
  clients: [
    { client_id: "inspector", client_secret: "s3:cr+et", redirect_uris: [inspector] },
    ...Object.keys(holders).map((client_id) => ({ client_id, ...machine })),
  ],
  pkce: { required: () => true },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({ scope: "api", audience, accessTokenFormat: "jwt" }),
    },
  },
  // This also lets a holder have an `exp` that is past.
  formats: { customizers: { jwt: (_, __, { payload }) => Object.assign(payload, holders[payload.sub]) } },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
});

async function signIn(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: params.login_hint, clientId: params.client_id });
  grant.addOIDCScope("openid");
  grant.addResourceScope(params.resource, "api");
  const result = { login: { accountId: params.login_hint }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

const answer = provider.callback();
createServer((request, response) => (request.url.startsWith("/interaction/") ? signIn : answer)(request, response)).listen(port, "127.0.0.1");
process.stdin.on("end", process.exit).resume();
