"""Fetches a model, checks it, and brings its weights to a device. It may not run one.

`prepare` does all that needs no device: `sources` fetches the files, `formats` reads them, `model_config` makes a
config of them, and `weights` matches their tensors to what the config declares. `weight_loader` then copies those.
"""
