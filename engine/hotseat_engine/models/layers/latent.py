"""Multi-head latent attention."""


class LatentAttention:
    pass
