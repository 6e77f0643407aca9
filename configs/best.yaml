# The best way that we have found to meet a classifier's goal: valuetree decode --config best --checkpoint runs/demo
decode:
  method: steer
  top_p: 0.5

# It against best-of-n: valuetree compare --config best --checkpoint runs/demo --prompts FILE --output_dir OUT
compare:
  prompts: "{prompts}"
  limit: 512
  samples: 2
  top_p: 0.5
  metrics: [goal_rate, perplexity, dist_2, coherence, degenerate]
  judge: nli:positive
  baseline: PPO
  methods:
    - {name: PPO, method: sample}
    - {name: best-of-n by reward, method: best-of-n, guide: reward, candidates: [2, 3, 6]}
    - {name: PPO-MCTS, method: mcts}
    - {name: steer, method: steer}
    - {name: "steer, one pass", method: steer, plain_attempts: 0, steered_attempts: 1, proposals: 2}
