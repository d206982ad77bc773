"""Libraries whose import would delay the first token."""

SLOW_IMPORTS = frozenset(
    [
        "fastapi",
        "huggingface_hub",
        "llguidance",
        "matplotlib",
        "ray",
        "rich",
        "scipy",
        "torch",
        "transformers",
    ]
)
