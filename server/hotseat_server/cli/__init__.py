"""The `hotseat` command: it parses the arguments, wires the packages below together, and picks the exit code."""
