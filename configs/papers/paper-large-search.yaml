# The PPO-MCTS paper's table on its own model, sized for two cores. docs/results.md lists the departures.
# Unlike `paper-large-cpu`, it searches both with and without the KL term, and at the paper's S = k = 50.
#   valuetree run --config paper-large-search --prompts DIR --output_dir OUT
# DIR holds DExperts' negative_prompts.jsonl and neutral_prompts.jsonl. Run again, it continues.
extends: paper-large-cpu

run:
  trainings:
    small: {}
    large:
      model: openai-community/gpt2-large
      critic: "{output_dir}/small"
      prompts: ["{prompts}/neutral_prompts.jsonl", demo:train/negative]
      limit: 535  # Of each, so that half are negative.
      steps: 20  # Sampling is then near the paper's 52%, on rows 513 to 768.
      critic_steps: 0
      episodes_per_step: 32
      samples_per_prompt: 2
      kl_coef: 0.15
      learning_rate: 4e-4
      critic_learning_rate: 3e-4
      head_learning_rate: 3e-4
      lr_schedule: constant
      save_steps: 1
      refit: true

fit-critic:
  critic_target: goal

compare:
  kl_term: false
  kv_budget_gb: 2
  methods:
    - &large {name: PPO, method: sample, checkpoint: "{output_dir}/large"}
    - {<<: *large, name: base model, untrained: true}
    - {<<: *large, name: "PPO-MCTS, further-fitted critic", method: mcts, critic: refit}
    - {<<: *large, name: "PPO-MCTS, S = k = 50", method: mcts, critic: refit, simulations: 50, branching: 50, limit: 64, baseline: null}
    - {<<: *large, name: guided, method: guided, critic: refit, branching: 50}
    - {<<: *large, name: PPO-MCTS, method: mcts}
    - {<<: *large, name: "PPO-MCTS, KL term", method: mcts, kl_term: true}
    - {<<: *large, name: stepwise-value, method: stepwise-value, branching: 10, anneal: true}
    - {<<: *large, name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {<<: *large, name: best-of-10 by critic, method: best-of-n}
