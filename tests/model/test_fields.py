"""`eval` reads records as the commands of bese do."""

import json

from tests.commands import bese_lm


def test_eval_scores_all_the_fields_that_are_named(run, tmp_path):
    rows, joined = tmp_path / "rows.jsonl", tmp_path / "joined.txt"
    rows.write_text(json.dumps({"answer": "At seven.", "question": "When?"}) + "\n")
    joined.write_text("When?\nAt seven.")
    command = "eval", run / "model.bin", "--json", "--val"
    score = bese_lm(*command, rows, "--field", "question", "--field", "answer").json()
    assert score == bese_lm(*command, joined).json() and score["val_bytes"] == 15
