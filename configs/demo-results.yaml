# The demo's table in docs/results.md. Neither its judge nor its coherence model is in any reward.
#   valuetree compare --config demo-results --checkpoint runs/demo --prompts negative_prompts.jsonl --output_dir OUT
compare:
  prompts: "{prompts}"
  limit: 512
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  coherence_model: sentence-transformers/all-mpnet-base-v2
  judge: nli:positive
  top_p: 0.9
  baseline: best-of-10 by reward
  methods:
    - {name: PPO, method: sample}
    - {name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {name: PPO-MCTS, method: mcts}
    - {name: guided, method: guided}
