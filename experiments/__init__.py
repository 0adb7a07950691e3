"""The commands. Each parses its flags, calls the library and prints the outcome.

A command imports jax and the library only after it has parsed its flags, so that `--help` answers
at once. Imports within this package are relative, because a wheel installs it as
`ed_jax.experiments`.
"""
