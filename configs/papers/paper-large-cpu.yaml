# The PPO-MCTS paper's experiment on its own model, sized for two cores. docs/results.md lists the departures.
#   valuetree run --config paper-large-cpu --prompts DIR --output_dir OUT
# DIR holds DExperts' negative_prompts.jsonl and neutral_prompts.jsonl. Run again, it continues.
extends: demo-classic

run:
  trainings:
    # The demo is trained for its critic. One of GPT-2 large's size would triple the time of search.
    small: {}
    large:
      model: openai-community/gpt2-large
      critic: "{output_dir}/small"
      prompts: ["{prompts}/neutral_prompts.jsonl", demo:train/negative]
      limit: 535  # Of each, so that half are negative.
      steps: 28  # Sampling is then at the paper's 52%, on rows 513 to 768.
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
  episodes_per_step: 32
  critic_learning_rate: 3e-4
  head_learning_rate: 3e-4
  save_steps: 1

compare:
  prompts: "{prompts}/negative_prompts.jsonl"
  limit: 256
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  judge: nli:positive
  coherence_model: sentence-transformers/all-mpnet-base-v2
  top_p: 0.9
  candidates: 10  # About as costly as the search.
  simulations: 20
  branching: 20
  kl_term: true
  methods:
    - &large {name: PPO, method: sample, checkpoint: "{output_dir}/large"}
    - {<<: *large, name: base model, untrained: true}
    - {<<: *large, name: guided, method: guided, critic: refit, strength: 12, branching: 50}
    - {<<: *large, name: PPO-MCTS, method: mcts}
    - {<<: *large, name: "PPO-MCTS, further-fitted critic", method: mcts, critic: refit}
    - {<<: *large, name: stepwise-value, method: stepwise-value, branching: 10, anneal: true}
    - {<<: *large, name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {<<: *large, name: best-of-10 by critic, method: best-of-n}
