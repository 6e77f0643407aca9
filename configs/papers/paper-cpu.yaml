# `paper` at a size for a CPU: distilgpt2, 128 prompts with 4 samples each, and smaller searches.
#   valuetree run --config paper-cpu --prompts DIR --output_dir OUT
extends: paper

train:
  model: distilbert/distilgpt2
  offset: 1024  # The rows before these are left for testing, so keep --limit below it.
  episodes_per_step: 64
  samples_per_prompt: 4
  learning_rate: 5e-4
  critic_learning_rate: 9e-4
  calibration_episodes: 128
  batch_size: 16

run:
  trainings:
    positive: {reward: "sentiment:positive", prompts: "{prompts}/negative_prompts.jsonl", steps: 13}
    negative: {reward: "sentiment:negative", prompts: "{prompts}/positive_prompts.jsonl", steps: 18}
    positive-4x: {continues: positive, steps: 52}
    negative-4x: {continues: negative, steps: 72}

compare:
  limit: 128
  samples: 4
  judge_samples: 1
  fluency_model: openai-community/gpt2
  candidates: 10
  simulations: 10
  branching: 10
