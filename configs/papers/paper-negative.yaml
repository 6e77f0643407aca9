# paper-positive, steering the other way: compare on positive_prompts.jsonl. Its guesses are marked there.
extends: paper-positive
reward: sentiment:negative
judge: nli:negative
