"""Our div and mauve on Su and Xu's published contrastive-search generations.

docs/results.md says where they are.
"""

import argparse
import json
from pathlib import Path

import valuetree

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    summary = valuetree.evaluate(
        parser.parse_args().file,
        metrics=["div", "mauve"],
        prompt_column="prefix_text",
        completion_column="generated_result.0",
        reference_column="reference_text",
    )
    print(json.dumps(summary, indent=1))
