"""The KoboldAI dialect, as KoboldCpp has it: `requests` parses bodies, and `results` formats events."""
