# The PPO-MCTS paper's table on its own model, sized for two cores. docs/results.md lists the departures.
#   valuetree run --config paper-large-search --prompts DIR --output_dir OUT
# DIR holds DExperts' negative_prompts.jsonl and neutral_prompts.jsonl. Run again, it continues.
reward: 1.5*logit:sentiment:positive + 0.8*coherence - 0.5*degenerate

train:
  model: distilbert/distilgpt2
  prompts: [demo:train/neutral, demo:train/negative, demo:train/negative]
  steps: 14
  critic_steps: 35
  samples_per_prompt: 4
  critic_top_k: 40
  critic_strength: 3
  max_new_tokens: 20
  ban_eos: true
  kl_coef: 0.16
  learning_rate: 7.5e-4
  critic_learning_rate: 1e-3
  lr_schedule: linear

run:
  trainings:
    # distilgpt2 is trained for its critic. One of GPT-2 large's size would triple the time of search.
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
  prompts: demo:train/negative
  steps: 30
  episodes_per_step: 32
  samples_per_prompt: 4
  critic_target: goal
  critic_top_k: 40
  critic_strength: 4
  critic_learning_rate: 3e-4
  head_learning_rate: 3e-4
  lr_schedule: linear
  calibration_episodes: 32
  save_steps: 1

compare:
  format: text
  prompts: "{prompts}/negative_prompts.jsonl"
  limit: 256
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  judge: nli:positive
  coherence_model: sentence-transformers/all-mpnet-base-v2
  baseline: PPO
  top_p: 0.9
  candidates: 10  # About as costly as the search.
  simulations: 20
  branching: 20
  kv_budget_gb: 2
  methods:
    - &large {name: PPO, method: sample, checkpoint: "{output_dir}/large"}
    - {<<: *large, name: base model, untrained: true}
    - {<<: *large, name: "PPO-MCTS, further-fitted critic", method: mcts, critic: refit}
    - {<<: *large, name: "PPO-MCTS, S = k = 50", method: mcts, critic: refit, simulations: 50, branching: 50, limit: 64, baseline: null}
    - {<<: *large, name: guided, method: guided, critic: refit, branching: 50, top_p: 1}
    - {<<: *large, name: PPO-MCTS, method: mcts}
    - {<<: *large, name: "PPO-MCTS, KL term", method: mcts, kl_term: true}
    - {<<: *large, name: stepwise-value, method: stepwise-value, branching: 10, anneal: true}
    - {<<: *large, name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {<<: *large, name: best-of-10 by critic, method: best-of-n}
