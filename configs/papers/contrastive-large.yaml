# contrastive-gpt2 on wikinews, with the largest expert that suits a CPU.
#   valuetree compare --config contrastive-large --prompts DIR --output_dir OUT
extends: contrastive-gpt2
compare:
  model: openai-community/gpt2-large
  prompts: "{prompts}/wikinews.jsonl"
  limit: 128
  max_new_tokens: 64  # MAUVE would need 128, and twice the time.
  metrics: [div, coherence, degenerate]
  kv_budget_gb: 6
  coherence_model: sentence-transformers/all-MiniLM-L6-v2
