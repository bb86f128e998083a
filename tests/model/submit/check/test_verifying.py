"""What `check --data` vouches for: every claim, every seed, and no validation text in training."""

import json
import random
import re
import shutil
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import bese
from bese.data.dataset import open_dataset
from bese.data.prepare import prepare
from bese.data.shards import shard_header
from model.submit.check.findings import Finding
from model.submit.check.leaks import no_leak, search_leaks
from model.submit.check.logs import TrainLog
from model.submit.check.model import ModelChecks
from model.submit.check.report import Check, open_submission
from model.world import World
from tests.commands import bese_lm
from tests.model.support import CPU, packed_from, result_of

pytestmark = pytest.mark.slow

NOT_VOUCHED = {"name", "author", "github_id", "date", "blurb", "bese_version"}
LOG_FACTS = [
    r"^seed:(\d+)",
    r"hardware:(.*)",
    r"max_wallclock_seconds:(\d+)",
    r'^data:"(.*?)"',
    *(rf"\b{key}:(\S+)" for key in ("normalization", "lossless", "official_validation")),
    *(rf"\b{key}:(\S+)" for key in ("val_tokens", "val_bytes", "val_text_id", "leak_check")),
    *(rf"\b{key}:(\S+)" for key in ("shards_sha256", "code_sha256", "finished steps")),
    r"^finished.*train_time:(\d+)",
    r"eval_time:(\d+)",
    *(rf"^{start}.*: (\d+) bytes" for start in ("Serialized", "Code size", "Total submission")),
    *(
        rf"^{line}.* val_{x}:(\S+)"
        for line in ("final_pass", r"\w+w_exact")
        for x in ("loss", "bpb")
    ),
    r"roundtrip_exact.* val_bpb:(\S+)",
    *(rf"^settings.* {key}=(\S+)" for key in ("layers", "seed", "matrix_lr", "method", "tilt")),
]
README_FACTS = [
    *(rf"{words} (\d\.\d+)" for words in ("^Mean val_bpb", "deviation", r"t\)", r"\d to", "trip")),
    *(rf"^\| +2 (?:\|[^|]+){{{column}}}\| +(\d+\.\d{{5}}|\d+)" for column in range(9)),
]


@pytest.fixture
def entry(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "entry")


@pytest.fixture(autouse=True)
def without_the_slow_rules(monkeypatch):
    """They test our code, which no edit of a folder changes."""
    for rule in ("causal", "normalized", "compression"):
        monkeypatch.setattr(ModelChecks, rule, lambda self: Finding("PASS", ""))


def check(folder, *flags):
    outcome = bese_lm("check", folder, "--json", *flags)
    report = json.loads(outcome.out)
    assert outcome.status == (not report["passed"])
    return report | {rule["rule"]: f"{rule['status']} {rule['detail']}" for rule in report["rules"]}


def other_than(value, chance):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + chance.choice([-1, 1, 1000])
    if isinstance(value, float):
        return value + chance.choice([-1, 1]) * chance.uniform(0.003, 0.01)
    flags = {"True": "False", "False": "True", "none": "challenge", "non_record_16mb": "10min_16mb"}
    if re.fullmatch(r"[\d.]+", value):
        return f"{float(value) + 0.001:.8f}" if "." in value else str(int(value) + 7)
    place = chance.randrange(len(value))
    return flags.get(value, value[:place] + "01"[value[place] == "0"] + value[place + 1 :])


def json_edits(value, chance):
    """`value`, with each one of its leaves changed in turn."""
    if not isinstance(value, dict | list):
        yield other_than(value, chance)
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for changed in json_edits(value[key], chance) if key not in NOT_VOUCHED else ():
            yield (copy := value.copy(), copy.__setitem__(key, changed))[0]


def text_edits(text, patterns, chance):
    for pattern in patterns:
        start, end = [*re.finditer(pattern, text, re.MULTILINE)][-1].span(1)
        yield text[:start] + other_than(text[start:end], chance) + text[end:]


def all_edits(entry, chance):
    for claims in json_edits(json.loads((entry / "submission.json").read_text()), chance):
        yield "submission.json", json.dumps(claims).encode()
    stated = json.loads((entry / "submission.json").read_text())
    yield "submission.json", json.dumps(stated | {"n_seeds": 10}).encode()
    for pattern in LOG_FACTS:
        name = f"train_seed{chance.choice([1, 2, 3])}.log"
        if "data:" in pattern:
            name = f"train_seed{stated['model_seed']}.log"
        yield name, next(text_edits((entry / name).read_text(), [pattern], chance)).encode()
    for name, patterns in {
        "README.md": README_FACTS,
        "train_gpt.py": [r"^layers = (\d+)", r'^TOKENIZER = "(\w+)', r"^SHARD_MAGIC = (\d+)"],
        "tokenizer.json": [r'"merges":\[\[(\d+)'],
    }.items():
        for text in text_edits((entry / name).read_text(), patterns, chance):
            yield name, text.encode()
    model = bytearray((entry / "model.bin").read_bytes())
    model[chance.randrange(len(model))] ^= 1
    yield "model.bin", model


def test_any_one_edit_fails(entry, corpus):
    data, count = open_dataset(corpus / "shards"), 0

    def fails():
        """As the command does, but only as far as the first failure."""
        progress = partial(nullcontext, lambda share: None)
        rules = Check(open_submission(entry, None, None), data, World(CPU), progress).rules()
        return any(finding.status == "FAIL" for _, finding in rules)

    assert not fails()
    for count, (name, edited) in enumerate(all_edits(entry, random.Random(0)), 1):
        honest = (entry / name).read_bytes()
        (entry / name).write_bytes(edited)
        assert fails(), (count, name, {*edited.split()} - {*honest.split()})
        (entry / name).write_bytes(honest)
    assert count > 70


def test_it_names_the_seeds_that_it_verified(entry, sweep, corpus, tmp_path):
    data = ["--data", corpus / "shards"]
    shown = json.loads((entry / "submission.json").read_text())["model_seed"]
    assert check(entry)["verified_seeds"] == []
    one = check(entry, *data)
    assert one["verified_seeds"] == [shown] and "not verified" in one["score"]
    every = check(entry, *data, "--runs", sweep)
    assert every["passed"] and every["verified_seeds"] == [1, 2, 3]
    runs, other = shutil.copytree(sweep, tmp_path / "runs"), shown % 3 + 1
    (runs / f"seed{other}" / "model.bin").unlink()
    assert f"no model file of seed(s) {other}" in check(entry, *data, "--runs", runs)["score"]


def test_a_forged_seed_without_a_model_in_the_folder_fails_with_the_runs(sweep, corpus, tmp_path):
    runs = shutil.copytree(sweep, tmp_path / "runs")
    seed = min((1, 2, 3), key=lambda seed: (result_of(runs / f"seed{seed}")["bytes_total"], -seed))
    result, log = result_of(runs / f"seed{seed}"), runs / f"seed{seed}" / "train.log"
    for key in ("val_bpb", "val_loss"):
        log.write_text(log.read_text().replace(f"{result[key]:.8f}", f"{result[key] * 0.99:.8f}"))
        result[key] *= 0.99
    log.with_name("result.json").write_text(json.dumps(result))
    entry, data = packed_from(runs), ["--data", corpus / "shards"]
    assert check(entry, *data)["passed"]
    assert re.match(
        rf"FAIL .*seed{seed}.*not the logged", check(entry, *data, "--runs", runs)["score"]
    )


def test_one_model_does_not_pass_as_two_seeds(entry):
    first, second = (entry / f"train_seed{seed}.log" for seed in (1, 2))
    digest = re.findall(r"model_sha256:\w+", first.read_text())[-1]
    second.write_text(re.sub(r"model_sha256:\w+", digest, second.read_text()))
    assert "the very same model file" in check(entry)["logs"]


def test_the_runs_show_each_seeds_true_size(entry, sweep):
    seed = json.loads((entry / "submission.json").read_text())["model_seed"] % 3 + 1
    log = entry / f"train_seed{seed}.log"
    log.write_text(re.sub(r"(Serialized.*: )\d", r"\1", log.read_text()))
    assert re.match(rf"FAIL .*seed{seed}", check(entry, "--runs", sweep)["size"])


def test_a_log_of_something_else_is_no_seeds(entry):
    (entry / "check.log").write_text(bese_lm("check", entry).out)
    assert check(entry)["passed"]


def test_a_score_of_endless_digits_fails(entry):
    log = entry / "train_seed1.log"
    log.write_text(log.read_text().replace("val_bpb:", "val_bpb:" + "9" * 400))
    assert check(entry)["logs"].startswith("FAIL")


def test_the_model_may_come_from_elsewhere(entry, sweep, run, corpus, tmp_path):
    data, model = ["--data", corpus / "shards"], (entry / "model.bin").rename(tmp_path / "m.bin")
    without = check(entry, *data)
    assert "--model" in without["files"]
    assert [x["rule"] for x in without["rules"] if x["status"] == "FAIL"] == ["files", "score"]
    assert check(entry, *data, "--model", model)["passed"]
    assert check(entry, *data, "--runs", sweep)["verified_seeds"] == [1, 2, 3]
    assert check(entry, "--model", run / "model.bin")["checksums"].startswith("FAIL")
    bese_lm("check", entry, "--model", tmp_path / "absent").refused("is not a file")


def test_data_never_passes_a_folder_that_has_no_model(corpus, run, tmp_path):
    assert check(tmp_path, "--data", corpus / "shards")["score"].startswith("FAIL")
    bese_lm("check", tmp_path, "--model", run / "model.bin").refused("did not pack")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (
            "\ntilt = 0.15",
            "\ntilt = 0.25",
            "eval.tilt is 0.25 in train_gpt.py, and 0.15 in model.bin",
        ),
        ("\nmlp_leak = 0.5", "\nmlp_leak = 0.3", "and 0.5 in model.bin"),
        ('TOKENIZER = "', 'TOKENIZER = "0', "another tokenizer"),
    ],
)
def test_the_script_must_have_the_config_and_tokenizer_of_the_model(entry, old, new, fault):
    script = entry / "train_gpt.py"
    script.write_text(script.read_text().replace(old, new))
    assert fault in check(entry)["config"]


def test_the_shards_script_counts_as_code_only_if_the_script_names_it(entry):
    assert check(entry)["size"].startswith("PASS")
    script = entry / "train_gpt.py"
    script.write_text(
        script.read_text().replace("# ======== model.nn.gpt", "import make_shards #...")
    )
    assert check(entry)["size"].startswith("FAIL")


def leaky_shards(corpus, out, tokenizer="bese288", change=str):
    leak = {"text": change(json.loads((corpus / "val.jsonl").read_text().split("\n")[1])["text"])}
    (out.parent / "leak.jsonl").write_text(json.dumps(leak))
    files = [corpus / "train.jsonl", out.parent / "leak.jsonl"], [corpus / "val.jsonl"]
    prepare(bese.load(tokenizer), *files, out, leak_check=False, shard_tokens=150)
    return out


def test_training_on_validation_text_shows_and_fails(corpus, tmp_path):
    shards = leaky_shards(corpus, tmp_path / "shards")
    flags = ["--config", corpus / "tiny.toml", "--data", shards, "--out", tmp_path / "run"]
    assert "leak_check:False" in bese_lm("train", *flags).ok().out
    entry = packed_from(tmp_path / "run")
    assert json.loads((entry / "submission.json").read_text())["leak_check"] is False
    assert "no leak check" in (entry / "README.md").read_text()
    assert re.match("SKIP .*no leak check", check(entry)["leak"])
    assert "FAIL the training shards hold 1 document" in check(entry, "--data", shards)["leak"]
    clean = check(entry, "--data", corpus / "shards")["leak"]
    assert re.match("SKIP .*not the shards that the runs read", clean)


def test_case_and_white_space_hide_no_leak(corpus, tmp_path):
    shards = leaky_shards(corpus, tmp_path / "shards", "bese-words1024", lambda x: f" {x.upper()}")
    assert search_leaks(open_dataset(shards), World(CPU))[0] == 1
    assert search_leaks(open_dataset(corpus / "shards"), World(CPU)) == (0, 0)


def test_a_copied_shard_is_a_leak(corpus, tmp_path):
    train, val = ([corpus / f"{name}.jsonl"] for name in ("train", "val"))
    texts = [json.loads(line)["text"] for line in train[0].read_text().splitlines()]
    tokenizer = bese.learn(texts, "sentencepiece", 400)
    prepare(tokenizer, train, val, tmp_path, normalization="challenge")
    (tmp_path / "manifest.json").unlink()
    tokens = np.fromfile(tmp_path / "fineweb_val_000000.bin", "<u2", offset=1024)
    (tmp_path / "fineweb_train_000001.bin").write_bytes(
        shard_header(len(tokens)) + tokens.tobytes()
    )
    data = open_dataset(tmp_path)
    assert search_leaks(data, World(CPU))[0] == 4 and not data.preparation["leak_check"]


def test_validation_text_inside_one_training_document_is_a_leak(corpus, tmp_path):
    texts = [json.loads(line)["text"] for line in (corpus / "val.jsonl").read_text().splitlines()]
    (tmp_path / "all.txt").write_text("\n\n".join(texts))
    inputs = bese.load("bese288"), [tmp_path / "all.txt", corpus / "train.jsonl"]
    prepare(*inputs, [corpus / "val.jsonl"], tmp_path / "out", leak_check=False)
    found = no_leak(open_dataset(tmp_path / "out"), [], World(CPU))
    assert found.status == "FAIL" and "100.0% of the validation text's passages" in found.detail
    prepare(*inputs, [corpus / "val.jsonl"], tmp_path / "cut")
    assert search_leaks(open_dataset(tmp_path / "cut"), World(CPU)) == (0, 0)


def test_shards_with_no_manifest_are_known_by_every_token(corpus, tmp_path):
    train, val = ([corpus / f"{name}.jsonl"] for name in ("train", "val"))
    texts = [json.loads(line)["text"] for line in train[0].read_text().splitlines()]
    prepare(
        bese.learn(texts, "sentencepiece", 400), train, val, tmp_path, normalization="challenge"
    )
    digest = open_dataset(tmp_path).fingerprint
    (tmp_path / "manifest.json").unlink()
    logs, shard = (
        [TrainLog(tmp_path, f"shards_sha256:{digest}")],
        tmp_path / "fineweb_train_000000.bin",
    )
    assert no_leak(before := open_dataset(tmp_path), logs, World(CPU)).status == "PASS"
    shard.write_bytes(shard.read_bytes()[:-4] + shard.read_bytes()[-8:-4])
    assert (after := open_dataset(tmp_path)).fingerprint == before.fingerprint
    assert "not the shards that the runs read" in no_leak(after, logs, World(CPU)).detail
