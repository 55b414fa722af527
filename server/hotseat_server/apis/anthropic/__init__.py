"""Anthropic's Messages dialect: `blocks` and `requests` parse bodies, and `responses` formats events."""
