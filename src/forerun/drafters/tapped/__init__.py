"""Drafters that read the target's hidden states, which run on the native kernels.

Each kind has one file: `eagle3`, `mtp`, `assistant`, `dflash` and `medusa`. The rest is shared.
"""
