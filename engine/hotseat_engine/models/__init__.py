"""Runs a model: the `decoder` stacks the `layers` that a config declares, and `families` make those configs.

A model of no native family runs on the `transformers_backend`. This package may not import `loading`, and knows no
file format: it is handed its weights.
"""
