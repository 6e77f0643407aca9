# `steer` as tuned for sentiment, where the classifier may be asked:
#   valuetree decode --config best --checkpoint runs/demo --prompt TEXT
decode: &best
  method: steer
  top_p: 0.5
  keep: 4
  floor: 0.05
  proposals: 4
  policy_weight: 0.05

# It against best-of-n: valuetree compare --config best --checkpoint runs/demo --prompts FILE --output_dir OUT
# A rival's gain is measured from the `best` that takes no longer than it does.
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
    - {<<: *best, name: "best, one rewrite", steered_attempts: 1}
    - {name: best-of-2 by reward, method: best-of-n, guide: reward, candidates: 2, baseline: "best, one rewrite"}
    - {<<: *best, name: best}
    - {name: best-of-4 by reward, method: best-of-n, guide: reward, candidates: 4, baseline: best}
    - {name: best-of-7 by reward, method: best-of-n, guide: reward, candidates: 7, baseline: best}
    - {name: PPO-MCTS, method: mcts, baseline: "best, one rewrite"}
