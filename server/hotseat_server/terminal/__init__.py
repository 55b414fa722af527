"""What the commands share with whoever runs them: flags made from the settings, log lines and progress bars.

Any package of the server may use this one, so it imports no other.
"""
