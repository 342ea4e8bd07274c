import re
from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="fvr_keras",
    version=re.findall(r'__version__ = "(.+)"', Path("fvr_keras/__init__.py").read_text())[0],
    description="Feature Variance Regularization for Keras",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=find_packages(include=["fvr_keras*"]),
    package_data={"fvr_keras": ["py.typed", "experiments/templates/*"]},
    entry_points={"console_scripts": ["fvr = fvr_keras.cli:main"]},
    install_requires=[
        "charset-normalizer",
        "filelock",
        "imagecodecs",  # for 16-bit colour, of which Pillow keeps only the high byte
        "importlib_resources",  # tensorflow-datasets needs it and does not say so
        "jinja2",
        "keras>=3.16",
        "matplotlib",
        "numpy<2.6",  # TensorFlow 2.22 does not import on NumPy 2.6
        "opencv-python-headless>=4.12",
        "optuna>=5.1",
        "pillow>=11.3",
        "pillow-heif>=1.0",
        "pyyaml",
        "rich",
        "scikit-learn",
        "scipy",
        "tensorboard",
        "tensorflow>=2.22",
        "tensorflow-datasets>=4.9.10",
        "threadpoolctl",
        "tyro>=1.0",
        "wrapt",
    ],
    extras_require={
        "vision": ["huggingface_hub>=2.10", "keras-cv>=0.9", "keras-hub>=0.34.1", "safetensors"],
        "gpu": ["tensorflow[and-cuda]>=2.22; sys_platform == 'linux'"],
        "litert": ["ai-edge-litert"],
        "onnx": ["onnx", "onnxruntime", "tf2onnx"],
        "dev": [
            "cityscapesscripts",
            "hypothesis",
            "import-linter",
            "mypy",
            "pandas",
            "playwright",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "tifffile",
        ],
    },
)
