# The best way that we have found to meet a classifier's goal: valuetree decode --config best --checkpoint runs/demo
decode:
  method: steer
  top_p: 0.5

# It against best-of-n at equal cost: valuetree compare --config best --checkpoint runs/demo --prompts FILE ...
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
    - {name: best-of-n by reward, method: best-of-n, guide: reward, candidates: [2, 4, 8]}
    - {name: PPO-MCTS, method: mcts}
    - {name: best, method: steer, critic: refit}
    - {name: "best, one pass", method: steer, critic: refit, plain_attempts: 0, steered_attempts: 1, proposals: 2}
