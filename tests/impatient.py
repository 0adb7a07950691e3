"""The train command, which waits two seconds for a shared folder and not NFS's minute."""

from ed_jax.runs import folder
from experiments import command, train

if __name__ == "__main__":
    folder._NFS_SECONDS = 2
    command.run(train.main)
