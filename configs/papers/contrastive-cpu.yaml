# contrastive-gpt2 at a size for a CPU.
extends: contrastive-gpt2
compare:
  model: openai-community/gpt2
  amateur: distilbert/distilgpt2
  limit: 200
  max_new_tokens: 128
  coherence_model: sentence-transformers/all-MiniLM-L6-v2
