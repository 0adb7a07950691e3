"""Builds a wheel with one package: `experiments/` and `configs/` install inside `ed_jax`."""

import pathlib
import re

from setuptools import find_packages, setup

ROOT = pathlib.Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (ROOT / "ed_jax/__init__.py").read_text("utf-8"))
# tokenizers 1.0 has another API, and transformers does not install beside it.
PRETRAINED = ["huggingface_hub>=1", "safetensors>=0.5", "tokenizers>=0.21,<1"]

setup(
    name="ed-jax",
    version=VERSION,
    description="Effective Degree in JAX: measure and penalise the complexity of a network",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    keywords=["effective degree", "generalization", "regularization", "jax", "flax"],
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["ed_jax", "ed_jax.*"]),
        "ed_jax.experiments",
        "ed_jax.experiments.benchmarks",
        "ed_jax.configs",
        "ed_jax.configs.studies",
    ],
    package_dir={"ed_jax.experiments": "experiments", "ed_jax.configs": "configs"},
    package_data={"ed_jax": ["py.typed", "reporting/page.html"]},
    entry_points={"console_scripts": ["ed-jax = ed_jax.experiments.cli:main"]},
    install_requires=[
        "absl-py",
        "charset-normalizer>=3",
        "chex>=0.1.91",
        "cloudpickle>=3",
        "etils[epath]>=1.13",
        "flax>=0.12.8",
        "fsspec",
        "gcsfs",
        "grain>=0.2.19",
        "jax>=0.10.2,<0.12.2",  # Beside 0.12.2, flax 0.12.12 cannot import NNX.
        "jinja2>=3.1",
        "joblib",
        "matplotlib>=3.9",
        "ml-collections>=1.1",
        "mnist1d==0.0.2.post1",  # Its code is the data.
        "numpy>=2",
        "opencv-python-headless>=4.10",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12",
        "pillow>=11",
        "pyarrow>=18",
        "python-calamine>=0.12",
        "scikit-learn",
        "scipy>=1.16",
        "simplejpeg>=1.8",
        "tensorboardX",
        "tensorflow-datasets>=4.9.10",
        "tqdm",
        # TFDS needs these two, and declares neither.
        "h5py",
        "importlib_resources",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        # XLA's GPU compiler at jax's own version, without NVIDIA's libraries.
        "plan": ["jax[cuda13-local]"],
        "prepare": [
            "tensorflow-cpu; platform_machine == 'x86_64' and sys_platform == 'linux'",
            "tensorflow; platform_machine != 'x86_64' or sys_platform != 'linux'",
        ],
        "pretrained": PRETRAINED,
        "rl": ["envpool>=1.2.5"],
        "dev": [
            *PRETRAINED,
            "build",
            "equinox",
            "ipykernel",
            "ipywidgets",
            "mkdocs>=1.6,<2",
            "mkdocstrings[python]",
            "mypy",
            "nbclient",
            "openpyxl",
            "pandas",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
    },
)
