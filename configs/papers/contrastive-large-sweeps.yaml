# The paper's two analyses, up to GPT-2 large.
#   valuetree compare --config contrastive-large-sweeps --prompts DIR --output_dir OUT
extends: contrastive-large
compare:
  limit: 64
  num_beams: 1  # The paper has 5. For the same time, this buys five times the prompts.
  methods:
    - {name: gpt2-large against gpt2, method: contrastive-decoding, amateur_temperature: [0.1, 0.5, 1.0, 1.5, 2.0]}
    - name: expert
      method: contrastive-decoding
      amateur_temperature: 1.0
      model: &sizes [distilbert/distilgpt2, openai-community/gpt2, openai-community/gpt2-medium, openai-community/gpt2-large]
      amateur: *sizes
