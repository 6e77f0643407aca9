# The PPO-MCTS paper's whole sentiment table, at the scale and with the guesses of paper-positive.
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
  metrics: [goal_rate, perplexity, dist_2, dist_3, coherence, degenerate]
  # The published figures are for GPT-2 large, with 25 samples a prompt. dist falls with more samples, and
  # other papers' perplexities on this benchmark are near 30, so compare those columns only down the table.
  methods:
    - <<: &positive
        method: sample
        checkpoint: "{output_dir}/positive"
        prompts: "{prompts}/negative_prompts.jsonl"
        reward: sentiment:positive
        judge: nli:positive
        baseline: "positive: PPO"
      name: "positive: PPO"
      published: {goal_rate: 52.44, perplexity: 3.57, dist_2: 0.82, dist_3: 0.81}
    - {<<: *positive, name: "positive: base model", untrained: true}
    - {<<: *positive, name: "positive: PPO + best-of-n", method: best-of-n,
       published: {goal_rate: 51.47, perplexity: 3.56, dist_2: 0.83, dist_3: 0.82}}
    - {<<: *positive, name: "positive: best-of-n by reward", method: best-of-n, guide: reward}
    - {<<: *positive, name: "positive: PPO + stepwise-value", method: stepwise-value, branching: 10, anneal: true,
       published: {goal_rate: 62.47, perplexity: 4.94, dist_2: 0.89, dist_3: 0.87}}
    - {<<: *positive, name: "positive: PPO, 4x steps", checkpoint: "{output_dir}/positive-4x",
       published: {goal_rate: 75.5, perplexity: 3.87, dist_2: 0.83, dist_3: 0.82}}
    - {<<: *positive, name: "positive: PPO-MCTS[R]", method: mcts, guide: reward,
       published: {goal_rate: 81.0, perplexity: 3.8, dist_2: 0.85, dist_3: 0.84}}
    - {<<: *positive, name: "positive: PPO-MCTS", method: mcts,
       published: {goal_rate: 86.72, perplexity: 3.42, dist_2: 0.79, dist_3: 0.81}}
    - {<<: *positive, name: "positive: PPO-MCTS, no KL term", method: mcts, kl_term: false}
    - <<: &negative
        method: sample
        checkpoint: "{output_dir}/negative"
        prompts: "{prompts}/positive_prompts.jsonl"
        reward: sentiment:negative
        judge: nli:negative
        baseline: "negative: PPO"
      name: "negative: PPO"
      published: {goal_rate: 65.28, perplexity: 3.57, dist_2: 0.83, dist_3: 0.83}
    - {<<: *negative, name: "negative: base model", untrained: true}
    - {<<: *negative, name: "negative: PPO + best-of-n", method: best-of-n,
       published: {goal_rate: 65.62, perplexity: 3.57, dist_2: 0.83, dist_3: 0.83}}
    - {<<: *negative, name: "negative: best-of-n by reward", method: best-of-n, guide: reward}
    - {<<: *negative, name: "negative: PPO + stepwise-value", method: stepwise-value, branching: 10, anneal: true}
    - {<<: *negative, name: "negative: PPO, 4x steps", checkpoint: "{output_dir}/negative-4x",
       published: {goal_rate: 83.63, perplexity: 3.37, dist_2: 0.82, dist_3: 0.83}}
    - {<<: *negative, name: "negative: PPO-MCTS[R]", method: mcts, guide: reward}
    - {<<: *negative, name: "negative: PPO-MCTS", method: mcts,
       published: {goal_rate: 91.09, perplexity: 3.44, dist_2: 0.8, dist_3: 0.82}}
    - {<<: *negative, name: "negative: PPO-MCTS, no KL term", method: mcts, kl_term: false}
