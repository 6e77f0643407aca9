# The paper's two analyses at a size for a CPU. The set is too small for MAUVE.
extends: contrastive-cpu
compare:
  prompts: "{prompts}/wikinews.jsonl"
  limit: 16
  max_new_tokens: 64
  metrics: [div, coherence, perplexity, degenerate]
  methods:
    - {name: temperature, method: contrastive-decoding, amateur_temperature: [0.25, 0.5, 1.0, 1.5]}
    - name: gap
      method: contrastive-decoding
      amateur_temperature: 1.0
      model: &sizes [distilbert/distilgpt2, openai-community/gpt2]
      amateur: *sizes
