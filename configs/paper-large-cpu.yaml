# The PPO-MCTS paper's experiment on its own model, sized for two cores with bf16 instructions. It has not been run.
#   valuetree run --config paper-large-cpu --prompts DIR --output_dir OUT
# DIR holds DExperts' negative_prompts.jsonl and neutral_prompts.jsonl. Run again, it continues.
extends: paper-positive
dtype: bfloat16

train:
  prompts: ["{prompts}/neutral_prompts.jsonl", demo:train/negative]
  limit: 535  # Of each, so that half are negative.
  steps: 40
  episodes_per_step: 64
  calibration_episodes: 128
  learning_rate: 3e-4
  lr_schedule: linear
  batch_size: 16
  save_steps: 2

fit-critic:
  prompts: ["{prompts}/neutral_prompts.jsonl", demo:train/negative]
  limit: 535
  steps: 60
  samples_per_prompt: 4
  critic_top_k: 40
  critic_strength: 4
  calibration_episodes: 32
  lr_schedule: linear
  save_steps: 4

compare:
  prompts: "{prompts}/negative_prompts.jsonl"
  limit: 256
  samples: 1
  metrics: [goal_rate, perplexity, coherence, degenerate]
  fluency_model: openai-community/gpt2
  coherence_model: sentence-transformers/all-mpnet-base-v2
  candidates: 10
  simulations: 20
  branching: 20
  methods:
    - {name: base model, method: sample, untrained: true}
    - {name: PPO, method: sample}
    - {name: best-of-10 by critic, method: best-of-n}
    - {name: best-of-10 by reward, method: best-of-n, guide: reward}
    - {name: stepwise-value, method: stepwise-value, branching: 10, anneal: true}
    - {name: PPO-MCTS, method: mcts}
    - {name: "PPO-MCTS, further-fitted critic", method: mcts, critic: refit}
    - {name: guided, method: guided, critic: refit, strength: 15, branching: 40}
