"""OpenAI's Responses API, which Codex and the agents' SDKs speak."""
