# The paper's two analyses, up to GPT-2 large. The set is too small for MAUVE.
#   valuetree compare --config contrastive-large-sweeps --prompts DIR --output_dir OUT
extends: contrastive-large
compare:
  limit: 64
  max_new_tokens: 64
  metrics: [div, coherence, degenerate]
  methods:
    - {name: gpt2-large against gpt2, method: contrastive-decoding, amateur_temperature: [0.1, 0.25, 0.5, 1.0, 1.5, 2.0]}
    - name: expert
      method: contrastive-decoding
      amateur_temperature: 1.0
      model: &sizes [distilbert/distilgpt2, openai-community/gpt2, openai-community/gpt2-medium, openai-community/gpt2-large]
      amateur: *sizes
