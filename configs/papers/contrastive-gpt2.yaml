# The contrastive decoding paper's table for GPT-2 XL against GPT-2. It needs a GPU.
#   valuetree compare --config contrastive-gpt2 --prompts DIR --output_dir OUT
# DIR holds wikinews.jsonl, wikitext.jsonl and story.jsonl, with a whole text in each row.
compare:
  format: text
  model: openai-community/gpt2-xl
  amateur: openai-community/gpt2
  amateur_temperature: 0.5
  prompts: ["{prompts}/wikinews.jsonl", "{prompts}/wikitext.jsonl", "{prompts}/story.jsonl"]
  prompt_tokens: 32
  max_new_tokens: 256
  ban_eos: true
  metrics: [div, mauve, coherence, degenerate]
  coherence_model: princeton-nlp/sup-simcse-bert-base-uncased
  methods:
    - {method: greedy}
    - {name: top-k 50, method: sample, top_k: 50}
    - {name: top-p 0.95, method: sample, top_p: 0.95}
    - {name: typical 0.95, method: sample, typical_p: 0.95}
    - {method: contrastive-search}
    - {method: contrastive-decoding}
