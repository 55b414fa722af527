"""What the commands share with whoever runs them: flags made from the settings, log lines and progress bars."""
