"""The HTTP process: the APIs, and the supervisor that switches models behind them. It never runs a model itself."""
