"""Reads the settings that each maker of quantized checkpoints writes, as rules that give each module its scheme."""
