# The paper's analysis of the gap between the models: every size of GPT-2 against every other.
extends: contrastive-gpt2
compare:
  prompts: "{prompts}/wikitext.jsonl"
  methods:
    - method: contrastive-decoding
      model: &sizes
        - openai-community/gpt2
        - openai-community/gpt2-medium
        - openai-community/gpt2-large
        - openai-community/gpt2-xl
      amateur: *sizes
