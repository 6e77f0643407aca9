# The demo's table in docs/results.md. Its coherence model is in no reward.
#   valuetree compare --config demo-results --checkpoint runs/demo --prompts negative_prompts.jsonl --output_dir OUT
compare:
  format: text
  prompts: "{prompts}"
  limit: 512
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  coherence_model: sentence-transformers/all-mpnet-base-v2
  # Every row draws among 50 candidates, as in the proxy's table, so that their KL can be compared.
  top_k: 50
  branching: 50
  baseline: best-of-10 by reward
  methods:
    - {name: PPO, method: sample}
    - {name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {name: PPO-MCTS, method: mcts}
    - {name: guided, method: guided}
    - {name: "guided, strength 8", method: guided, strength: 8, confidence: 0.95, mix: [1.5, 6, 1.7]}
