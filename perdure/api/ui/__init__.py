"""A chat in the Vercel AI SDK's protocol, for `useChat`."""
