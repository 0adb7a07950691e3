"""One file for each family of checkpoints, with its reader and its layout.

The table `architectures.FAMILIES` says which `model_type` belongs to which family.
"""
