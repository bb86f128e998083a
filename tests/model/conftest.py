import json

import pytest
import torch

import bese
from bese.data.prepare import prepare
from model.settings import ENVIRONMENT_NAMES
from model.train.demo import demo_documents
from tests.commands import bese_lm
from tests.model.support import TINY

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [*ENVIRONMENT_NAMES, "RUN_ID"]:
            patch.delenv(name, raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setattr("model.submit.check.SAMPLE_CHARACTERS", 400)  # most of check's time
        for name in ("matrix_rate", "product_rate"):  # a tenth of a tiny run's time
            patch.setattr(f"model.train.setup.{name}", lambda *_: 1e11)
        patch.setattr("model.train.planning.matrix_rate", lambda *_: 1e11)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """train.jsonl, val.jsonl, tiny.toml, and shards/ and lossy/ from the two BESE tokenizers."""
    folder = tmp_path_factory.mktemp("corpus")
    train, val = demo_documents()
    for name, documents in (("train", train[:60]), ("val", [text[:300] for text in val[:4]])):
        lines = [json.dumps({"text": text}) + "\n" for text in documents]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    for name, tokenizer in (("shards", "bese288"), ("lossy", "bese288-lossy")):
        inputs = [folder / "train.jsonl"], [folder / "val.jsonl"]
        prepare(bese.load(tokenizer), *inputs, folder / name)
    (folder / "tiny.toml").write_text(TINY)
    return folder


@pytest.fixture(scope="session")
def tiny(corpus):
    """The flags of a run that takes about a second."""
    return ["--config", corpus / "tiny.toml", "--data", corpus / "shards"]


@pytest.fixture(scope="session")
def run(tiny, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    out = tmp_path_factory.mktemp("runs") / "seed1337"
    bese_lm("train", *tiny, "--out", out).ok()
    return out


@pytest.fixture(scope="session")
def sweep(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    for seed in (1, 2, 3):
        bese_lm("train", *tiny, "--seed", seed, "--out", out / f"seed{seed}").ok()
    return out


@pytest.fixture(scope="session")
def packed(sweep, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed") / "entry"
    bese_lm("pack", sweep, "--out", out, "--author", "Team A", "--github-id", "team-a").ok()
    return out
