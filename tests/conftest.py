import os

import pytest

from tests.tiny import DRAFT_NOISE, make_checkpoint

os.environ["FORERUN_CACHE"] = "off"  # tests leave no packed weights in the home folder


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and no EOS. Shared, so never edit it."""
    return make_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """`tiny_target` with perturbed weights: often right, but not always."""
    return make_checkpoint(tmp_path_factory.mktemp("draft"), noise=DRAFT_NOISE)


@pytest.fixture(scope="session")
def small_model():
    """The hub id of the smallest real chat model."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
