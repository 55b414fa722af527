"""The OpenAI dialect: `requests` parses bodies to plain requests, and `responses` formats events."""
