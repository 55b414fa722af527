"""The OpenAI API: `requests` reads what clients send, `shapes` writes what they expect, and `routes` joins the two."""
