# The demo's policy trained on, with no price on KL, until it meets the goal as often as `best` does.
#   valuetree train   --config demo-classic --output_dir runs/demo
#   valuetree train   --config further --output_dir runs/further
#   valuetree compare --config further --checkpoint runs/demo --prompts FILE --output_dir runs/further/results
extends: best

train:
  model: runs/demo/checkpoints/step-000049/policy
  reward: sentiment:positive
  prompts: demo:train/negative
  steps: 10
  ban_eos: true
  kl_coef: 0
  learning_rate: 4e-4
  calibration_episodes: 64

compare:
  baseline: best
  methods:
    - {name: best, method: steer, keep: 4, floor: 0.05, proposals: 4, policy_weight: 0.05}
    - {name: PPO trained further, method: sample, checkpoint: runs/further}
