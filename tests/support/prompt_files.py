"""Two awkward rows, and what a data set should make of them."""

import json

NEEDS_SOLUTION = {"required_columns": {"solution": 'reward "correct"'}}
CLEAN = [("Name {x}, 日本 😀", {"solution": "007"}), ('Say "hi";\nthen stop', {"solution": "1/2"})]
ROWS = [{"prompt": prompt, **columns} for prompt, columns in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def contents(dataset):
    return [(prompt.content, prompt.columns) for prompt in dataset]
