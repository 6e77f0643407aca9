# The PPO-MCTS paper's whole sentiment table, at the scale and with the guesses of paper-positive. Not run.
#   valuetree run --config paper --prompts DIR --output_dir OUT
# DIR holds DExperts' negative_prompts.jsonl, neutral_prompts.jsonl and positive_prompts.jsonl.
extends: paper-positive

train:
  prompts: "{prompts}/neutral_prompts.jsonl"

run:
  trainings:
    positive: {reward: "sentiment:positive"}
    negative: {reward: "sentiment:negative"}
    positive-4x: {continues: positive, steps: 500}
    negative-4x: {continues: negative, steps: 500}

compare:
  reward: null  # Each half of the table has its own prompts, and is scored by its own reward.
  methods:
    - &positive
      name: "positive: PPO"
      method: sample
      checkpoint: "{output_dir}/positive"
      prompts: "{prompts}/negative_prompts.jsonl"
      reward: sentiment:positive
      judge: nli:positive
      baseline: "positive: PPO"
    - {<<: *positive, name: "positive: base model", untrained: true}
    - {<<: *positive, name: "positive: PPO + best-of-n", method: best-of-n}
    - {<<: *positive, name: "positive: best-of-n by reward", method: best-of-n, guide: reward}
    - {<<: *positive, name: "positive: PPO + stepwise-value", method: stepwise-value, branching: 10, anneal: true}
    - {<<: *positive, name: "positive: PPO, 4x steps", checkpoint: "{output_dir}/positive-4x"}
    - {<<: *positive, name: "positive: PPO-MCTS[R]", method: mcts, guide: reward}
    - {<<: *positive, name: "positive: PPO-MCTS", method: mcts}
    - &negative
      name: "negative: PPO"
      method: sample
      checkpoint: "{output_dir}/negative"
      prompts: "{prompts}/positive_prompts.jsonl"
      reward: sentiment:negative
      judge: nli:negative
      baseline: "negative: PPO"
    - {<<: *negative, name: "negative: base model", untrained: true}
    - {<<: *negative, name: "negative: PPO + best-of-n", method: best-of-n}
    - {<<: *negative, name: "negative: best-of-n by reward", method: best-of-n, guide: reward}
    - {<<: *negative, name: "negative: PPO, 4x steps", checkpoint: "{output_dir}/negative-4x"}
    - {<<: *negative, name: "negative: PPO-MCTS", method: mcts}
