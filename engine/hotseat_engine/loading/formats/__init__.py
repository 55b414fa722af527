"""How checkpoints are stored. It may know no family and no kind of layer.

A container implements `Checkpoint`, and `containers` chooses it. A quantized weight format implements
`base.WeightFormat`, and has a row in `quantization`.
"""
