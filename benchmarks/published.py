"""Our div and mauve on Su and Xu's published contrastive-search generations. docs/results.md says where they are."""

import argparse
import json
from pathlib import Path

import valuetree

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    rows = [
        {"prompt": row["prefix_text"], "completion": row["generated_result"]["0"], "reference": row["reference_text"]}
        for row in json.loads(parser.parse_args().file.read_text())
    ]
    print(json.dumps(valuetree.evaluate(rows, metrics=["div", "mauve"]), indent=1))
