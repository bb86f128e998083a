"""`bese-lm check`: a finding for each rule, and then whether the entry fits the leaderboard.

The rules on a folder's files are in folder.py, packed.py and foreign.py. Here are their order, and
the rules that need the model file or the shards. Our own code runs the model, never the folder's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bese
from bese.archive import stored_tokenizer
from bese.data.dataset import Dataset
from bese.data.encode import batched
from bese.data.filters import LeakIndex
from bese.data.shards import Shard
from bese.errors import BeseError
from bese.tokenizers.decoders import split_documents
from model.eval.predictor import Predictor
from model.eval.reader import predictions
from model.eval.score import Scorer
from model.experiments.origin import is_our_code
from model.experiments.tracks import NON_RECORD_TRACK, is_eight_h100s
from model.inference.compress import Compressor, json_lines
from model.quant.modelfile import OtherNetworkError, decode_model, read_model
from model.submit.folder import Finding, Submission, TrainLog, unchecked, verdict
from model.submit.foreign import ForeignSubmission
from model.submit.leaderboard.entry import is_official_count
from model.submit.packed import PackedSubmission, is_packed
from model.train.demo import demo_documents
from model.train.folder import logged_values
from model.train.setup import verify_shards
from model.world import World

NETWORK_RULES = ("causal", "sums to 1", "compression")
NO_LEAK_CHECK = "its shards were made with no leak check"
# In bpb. A record needs 0.005 nats a token, about 0.002 bpb, and one was accepted on 0.0011.
RESCORE_TOLERANCE = 0.0002
OTHER_FORMAT_TOLERANCE = 0.0005  # bf16 on a GPU and fp32 on a CPU round differently
SAMPLE_CHARACTERS = 1500
SAMPLE_WORDS = (12, 30)  # after which a new document begins, so that the probe meets three
PROBE_TOKENS = 320

# Opens a display, which is then called with the share of the scoring that is done.
ScoringProgress = Callable[[], AbstractContextManager[Callable[[float], None]]]


def open_submission(path: Path, model: Path | None, runs: Path | None) -> Submission:
    if not path.is_dir():
        raise BeseError(f"{path} is not a folder. Name a submission folder.")
    if model and not model.is_file():
        raise BeseError(f"--model {model} is not a file. Name a run's model.bin.")
    if is_packed(path):
        return PackedSubmission(path, model, runs)
    if model or runs:
        raise BeseError(f"bese did not pack {path}, so it takes neither --model nor --runs.")
    return ForeignSubmission(path)


def attempt(rule: Callable[..., Finding], *arguments: Any) -> Finding:
    """A rule that the folder cannot even be put to has failed."""
    try:
        return rule(*arguments)
    except BeseError as error:
        return Finding("FAIL", str(error))


@dataclass
class Check:
    """All ranks must take part. `data` is the shards of --data."""

    folder: Submission
    data: Dataset | None
    world: World
    progress: ScoringProgress
    verified: list[int] = field(default_factory=list)  # the seeds whose score came out again

    def report(self, show: Callable[[str, Finding], None]) -> dict[str, Any]:
        """As `--json` prints it. `show` gets each finding as it is made."""
        findings = {}
        for rule, finding in self.rules():
            findings[rule] = finding
            show(rule, finding)
        failed = self.world.on_first(lambda: any(x.status == "FAIL" for x in findings.values()))
        fit, reasons = self.leaderboard_fitness(findings)
        return {
            "passed": not failed,
            "rules": [{"rule": rule} | asdict(finding) for rule, finding in findings.items()],
            "verified_seeds": sorted(self.verified),
            "leaderboard": {"fit": fit, "detail": reasons},
        }

    def rules(self) -> Iterator[tuple[str, Finding]]:
        folder = self.folder
        yield "files", folder.files()
        yield "size", folder.size()
        yield "checksums", folder.checksums()
        if isinstance(folder, PackedSubmission) and folder.one_program:
            yield "one program", folder.one_program
        yield "time", folder.time()
        yield "logs", folder.agreement()
        yield "byte count", folder.byte_count()
        if isinstance(folder, PackedSubmission):
            yield "config", attempt(folder.one_config)
            yield "leak", attempt(no_leak, self.data, folder.logs, self.world)
            if folder.has_model:
                yield from self.model_rules(folder)
                return
        yield "lossless", stated_lossless(folder)
        yield from self.no_model("there is no bese model file, and the folder's code is never run")

    def no_model(self, reason: str) -> Iterator[tuple[str, Finding]]:
        """`--data` asks for the score to be tested, so a pass must mean that it was."""
        yield from ((rule, unchecked(reason)) for rule in NETWORK_RULES)
        untested = Finding("FAIL", f"--data cannot test the score: {reason}")
        yield "score", untested if self.data else unchecked(reason)

    def model_rules(self, folder: PackedSubmission) -> Iterator[tuple[str, Finding]]:
        def open_model() -> NetworkRules | str:
            try:
                return NetworkRules(folder.model, self.world)
            except OtherNetworkError as error:
                return str(error)

        try:
            network = self.world.on_all(open_model)
        except BeseError as error:
            yield "model file", Finding("FAIL", str(error))
            yield "lossless", stated_lossless(folder)
            yield from self.no_model("the model file does not open")
            return
        yield "lossless", attempt(lossless, folder.model, folder.model_log)
        if isinstance(network, str):
            yield from self.no_model(network)
            return
        # Our code runs the model, so a pass counts only if the folder's code is ours.
        one_program = not folder.one_program or folder.one_program.status == "PASS"
        ours = one_program and is_our_code(folder.source())
        not_ours = unchecked("train_gpt.py is not the code that bese generates")
        rules = network.causal, network.normalized, network.compression
        for rule, finding in zip(NETWORK_RULES, map(attempt, rules), strict=True):
            yield rule, finding if ours or finding.status == "FAIL" else not_ours
        score = unchecked("give --data the validation shards to score the model again")
        if self.data:
            score = attempt(self.score_again, folder, self.data)
        if score.status == "FAIL" and not ours:
            hint = "If train_gpt.py scores in a way of its own, run it with --score"
            score = Finding("FAIL", f"{score.detail}. {hint}")
        yield "score", score

    def score_again(self, folder: PackedSubmission, data: Dataset) -> Finding:
        facts = {
            "val_tokens": data.val_tokens - 1,  # the first is no target
            "val_bytes": data.val_bytes,
            "val_text_id": data.val_text_id,
            "normalization": data.normalization,
            "lossless": data.lossless,
            "official_validation": data.official,
        }
        other_text = [
            f"{key} is {value} in --data, and {folder.stated.get(key)} in submission.json"
            for key, value in facts.items()
            if folder.stated.get(key) != value
        ]
        if other_text:
            return Finding("FAIL", f"--data is not the logged text: {'; '.join(other_text)}")
        if not folder.models:
            return Finding("FAIL", "no log gives this model's score")
        faults, sound = [], []
        for seed, path in folder.models.items():
            model, name = self.world.on_all(partial(read_model, path)), folder.name_of(path)
            if data.tokenizer != model.tokenizer:
                return Finding("FAIL", f"--data holds shards of another tokenizer than {name}'s")
            predictor, log = Predictor(model, self.world.device), folder.by_seed[seed]
            with self.progress() as show:
                scorer = replace(Scorer.of(data, self.world), show_progress=show)
                found, claim = scorer.final(predictor)[1].bpb, log.scores[-1][1]
            alike = str(predictor.network.dtype) == f"torch.{log.word('dtype')}"
            if abs(found - claim) <= (RESCORE_TOLERANCE if alike else OTHER_FORMAT_TOLERANCE):
                sound.append(f"{name} scores {found:.5f}; the log says {claim:.5f}")
                self.verified.append(int(seed))
            else:
                faults.append(f"{name} scores {found:.5f}, not the logged {claim:.5f}")
        sound.append(f"verified seed(s): {', '.join(map(str, sorted(self.verified)))}")
        if left := ", ".join(seed for seed in folder.rows if seed not in folder.models):
            sound.append(f"not verified: {left}, which need --runs")
            faults += [f"{folder.runs} has no model file of seed(s) {left}"] * bool(folder.runs)
        return verdict(faults, "; ".join(sound))

    def leaderboard_fitness(self, findings: dict[str, Finding]) -> tuple[bool | None, str]:
        """True, False, or None where the files do not say; and the reasons."""
        folder, entry = self.folder, self.folder.entry
        failed = any(finding.status == "FAIL" for finding in findings.values())
        skipped = [rule for rule, finding in findings.items() if finding.status == "SKIP"]
        against, unknown = ["a rule fails"] * failed, folder.doubts()
        counts = [is_official_count(count) for _, count in folder.implied_bytes()]
        if entry.official_validation is False or not all(counts):
            against.append("it is not scored on the challenge's full validation set")
        elif not counts:
            unknown.append("the logs do not show which text was scored")
        if entry.hardware is None:
            unknown.append("no hardware is stated")
        elif not is_eight_h100s(entry.hardware):
            against.append(f"it ran on {entry.hardware}, not on 8 H100s (SXM)")
        if entry.track == NON_RECORD_TRACK and not against:
            against.append("it is entered on the non-record track")
        if folder.has_model and {*skipped} & {*NETWORK_RULES}:
            unknown.append(f"its own network was not checked ({', '.join(skipped)})")
        if "logs" in skipped:
            unknown.append("its score was not confirmed by its logs")
        if "leak" in skipped and had_no_leak_check(folder.logs):
            unknown.append(NO_LEAK_CHECK)
        if against:
            return False, "not fit: " + "; ".join(against)
        if unknown:
            return None, "cannot tell: " + "; ".join(unknown)
        others = [seed for seed in entry.seed_scores if seed not in map(str, self.verified)]
        if self.verified and others:
            skipped.append(f"the score of seed(s) {', '.join(others)}")
        left = f"; not checked: {', '.join(skipped)}" * bool(skipped)
        return True, f"fit, as far as checked: the full validation set, on 8 H100s{left}"


def sample_text() -> str:
    """With white space collapsed, so that a normalising tokenizer can restore it too."""
    words = " ".join(demo_documents()[1]).encode("ascii", "ignore").decode().split()
    return " ".join(words)[:SAMPLE_CHARACTERS].strip()


def lossless(model: Path, log: TrainLog | None) -> Finding:
    tokenizer, faults = bese.loads(stored_tokenizer(model.read_bytes(), str(model))), []
    text = bytes(range(256)) * tokenizer.lossless + sample_text().encode()
    if tokenizer.decode_bytes(tokenizer.encode(text)) != text:
        faults.append(f"the {tokenizer.kind} tokenizer is lossy: it does not restore a sample")
    if log and log.word("lossless") != "True":
        faults.append("the log says that the score is lossy")
    restores = "any bytes" if tokenizer.lossless else "a sample, and by the log the scored text"
    return verdict(faults, f"the {tokenizer.kind} tokenizer restores {restores}")


def stated_lossless(folder: Submission) -> Finding:
    """For a folder with no model file that we can read."""
    if folder.entry.lossless is False:
        return Finding("FAIL", f"{folder.entry.path.name} describes a lossy tokenizer")
    for path in sorted(folder.path.glob("*.json")):
        with suppress(BeseError):
            if bese.load(path).kind in ("bese-lossy", "classic"):
                return Finding("FAIL", f"{path.name} is a lossy tokenizer")
    return unchecked("that needs the tokenizer and the text that were scored")


class NetworkRules:
    """Tests of the final predictions, with their tilts and test-time training, on a short text."""

    def __init__(self, path: Path, world: World) -> None:
        self.blob, self.device = path.read_bytes(), world.device
        model = decode_model(self.blob, str(path))
        # So short a sample would never reach a global phase, so one follows its first document.
        scoring = replace(model.scoring, global_documents=min(1, model.scoring.global_documents))
        self.model = replace(model, scoring=scoring)
        # A GPU's backward pass adds in no fixed order, which would look like seeing the future.
        self.on_cpu = Predictor(self.model, torch.device("cpu"))
        words = sample_text().split()
        self.sample = [" ".join(words[a:b]) for a, b in pairwise([0, *SAMPLE_WORDS, None])]
        self.stream = bese.loads(model.tokenizer).encode_stream(self.sample)
        self.tokens = torch.from_numpy(self.stream[None, :PROBE_TOKENS].astype(np.int64))  # (1, T)

    def log_probs(self, tokens: torch.Tensor) -> torch.Tensor:
        """(T, vocab): the prediction after each of `tokens`."""
        return torch.cat([*predictions(self.on_cpu, tokens, tokens.shape[1])], 1)[0].double()

    def causal(self) -> Finding:
        before, length = self.log_probs(self.tokens), self.tokens.shape[1]
        cuts = {1, 2, length // 4, length // 2, length - 2, length - 1} & {*range(1, length)}
        for cut in sorted(cuts, reverse=True):
            changed = self.tokens.clone()
            changed[:, cut:] = (changed[:, cut:] + 1) % self.model.config.vocab_size
            if not torch.allclose(self.log_probs(changed)[:cut], before[:cut], rtol=0, atol=1e-5):
                fault = f"a prediction depends on its target or a later token (from {cut} on)"
                return Finding("FAIL", fault)
        return Finding(
            "PASS", f"changing later tokens changed no prediction, at {len(cuts)} places"
        )

    def normalized(self) -> Finding:
        error = (self.log_probs(self.tokens).exp().sum(-1) - 1).abs().max().item()
        if error < 1e-4:
            return Finding("PASS", f"predictions sum to 1 within {error:.0e}")
        return Finding("FAIL", f"a prediction does not sum to 1: it is off by {error:.2g}")

    def compression(self) -> Finding:
        """A decoder cannot look ahead, so a text that comes back from so few bytes is a proof."""
        compressor = Compressor(self.blob, "model.bin", self.device)
        compressor.model = self.model
        packed = compressor.compress(self.sample, "a sample", self.model.scoring)
        restored = compressor.decompress(packed, "the compressed sample")
        scorer = Scorer(self.stream, len("".join(self.sample)), World(self.device))
        score = scorer.final(Predictor(self.model, self.device))[1]
        implied = score.bpb * score.bytes / 8
        sizes = (
            f"{score.bytes:,} bytes became {len(packed):,}, where the score gives {implied:,.0f}"
        )
        faults = ["the sample did not come back"] * (restored != json_lines(self.sample))
        faults += [sizes] * (len(packed) > 1.01 * implied + 64)
        return verdict(faults, f"{sizes} and a header, and came back")


def had_no_leak_check(logs: Sequence[TrainLog]) -> bool:
    return any(log.word("leak_check") == "False" for log in logs)


def no_leak(data: Dataset | None, logs: Sequence[TrainLog], world: World) -> Finding:
    """Whether the training shards are free of validation text."""
    warning = f". By the log, {NO_LEAK_CHECK}" * had_no_leak_check(logs)
    if not (data and data.train):
        return unchecked(f"give --data the training shards too{warning}")
    read = {digest for log in logs for digest in logged_values(log.text, "shards_sha256")}
    are_others = bool(read - {world.on_first(data.sha256)})
    others = "these are not the shards that the runs read"
    leaks, share = search_leaks(data, world)
    quoted = f"{share:.1%} of the validation text's passages"
    if leaks or share > 0.5:  # web pages do quote each other
        found = f"{leaks:,} document(s) of the validation text" if leaks else quoted
        return Finding(
            "FAIL", f"the training shards hold {found}" + f", though {others}" * are_others
        )
    sound = f"{len(data.train)} training shard(s) hold no validation document"
    sound += f", and {quoted}" * bool(share)
    if are_others:
        return unchecked(f"{sound}, but {others}{warning}")
    return Finding("PASS", sound + "; no log shows that the runs read these" * (not read))


def search_leaks(data: Dataset, world: World) -> tuple[int, float]:
    """Training documents that are validation's, and the share of its passages that stand in any.

    It compares texts, as `bese prepare` does: other tokens, case or white space hide nothing.
    """
    tokenizer, index = bese.loads(data.tokenizer), LeakIndex()

    def batches(shards: Sequence[Shard], first: int, step: int) -> Iterator[list[bytes]]:
        documents = split_documents((shard.tokens() for shard in shards), data.bos_id)
        texts = map(tokenizer.decode, islice(documents, first, None, step))
        return (batch for batch, _ in batched((text, 0) for text in texts if text.strip()))

    def search() -> tuple[int, set[int]]:
        """Each rank takes its share of the training documents."""
        verify_shards(data, world)
        for text in chain.from_iterable(batches(data.val, 0, 1)):
            index.add(text)
        index.seal()
        leaks, quoted = 0, set()
        for texts in batches(data.train, world.rank, world.size):
            leaks += sum(text in index for text in texts)
            quoted |= index.quoted(texts)
        return leaks, quoted

    leaks, quoted = zip(*world.gather(world.on_all(search)), strict=True)
    return sum(leaks), index.passages.share(set().union(*quoted))
