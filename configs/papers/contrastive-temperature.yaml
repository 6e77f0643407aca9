# The paper's analysis of the amateur's temperature, on values of our choosing.
extends: contrastive-gpt2
compare:
  prompts: "{prompts}/wikitext.jsonl"
  methods:
    - {method: contrastive-decoding, amateur_temperature: [0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0]}
