"""The KoboldAI API, as KoboldCpp has it: `requests` and `routes`, and the `jobs` that a genkey finds."""
