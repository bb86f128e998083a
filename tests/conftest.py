import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which torch may do first
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # so that runs take fp32 on every x86 processor

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The reference data that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def faults():
    """Small inputs that once gave a wrong result."""
    if not (folder := SHARED.with_name("faults")).is_dir():
        pytest.skip("needs the inputs in ../shared/faults")
    return folder


@pytest.fixture(scope="session")
def gpt2_file():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except Exception as error:  # the client has many ways to say that it is offline
        pytest.skip(f"cannot download GPT-2's tokenizer: {type(error).__name__}")
